from mpqueue._codec.modules import is_own_file


def test_what_an_installer_has_listed_is_a_library_in_any_folder(tmp_path):
    records = {
        "library": "library/__init__.py,sha256=x,1\r\nlibrary/inner/part.py,,\r\nsingle.py,,\r\n",
        "edited": "__editable__.edited.pth,,\n",
    }
    for name, record in records.items():
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info" / "RECORD").write_text(record)
    libraries = {
        "library": "library/__init__.py",
        "library.inner.part": "library/inner/part.py",
        "single": "single.py",
    }
    own = {"edited": "edited/__init__.py", "handler": "handler.py", "library.mine": "library/mine.py"}
    for module, path in (libraries | own).items():
        assert is_own_file(module, str(tmp_path / path)) == (module in own)


def test_the_package_that_makes_the_pool_is_the_users_in_a_target_folder_too(programs):
    (programs.folder / "app-1.0.dist-info").mkdir()
    (programs.folder / "app-1.0.dist-info" / "RECORD").write_text("app.py,,\n")
    (programs.folder / "app.py").write_text(
        "import mpqueue\nSCALE = 1\ndef scale(): return SCALE\ndef make(): return mpqueue.Pool(1)"
    )
    programs.run("""
        import app
        with app.make() as pool:
            for app.SCALE in 2, 3:
                assert pool.submit(app.scale).result() == app.SCALE
    """)
