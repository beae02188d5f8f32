"""Jobs get the modules that the program has imported, and follow them through those that it has not."""

import pytest

from tests.programs import on_both_platforms


@on_both_platforms
@pytest.mark.parametrize("follow", [True, False])
def test_a_submodule_is_there_whenever_it_was_imported(programs, follow):
    programs.run(f"""
        import xml.dom.minidom
        with Pool(1, follow={follow}) as pool:
            assert pool.submit(lambda: xml.dom.minidom.Node.__name__).result() == "Node"
            import xml.sax.saxutils
            assert pool.submit(lambda: xml.sax.saxutils.escape("<")).result() == "&lt;"
    """)


@on_both_platforms
def test_a_change_is_followed_through_a_module_that_only_jobs_import(programs):
    (programs.folder / "config.py").write_text("RATE = 1")
    (programs.folder / "model.py").write_text("import config\ndef rate(): return config.RATE")
    programs.run("""
        import config
        def job():
            from model import rate
            return rate()
        with Pool(1) as pool:
            for config.RATE in 2, 3:
                assert pool.submit(job).result() == config.RATE
        assert "model" not in sys.modules
    """)
