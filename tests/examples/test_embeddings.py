import shutil
from pathlib import Path

import numpy as np
import skimage

SAMPLES = Path(skimage.__file__).with_name("data")


def test_it_embeds_each_photo_once_and_names_the_one_that_fails(run_example, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for name, sample in ("a cat.png", "chelsea.png"), ("b.png", "chelsea.png"), ("c.jpg", "rocket.jpg"):
        shutil.copy(SAMPLES / sample, photos / name)
    (photos / "d.png").write_text("no photo")
    done = run_example("embeddings.py", "photos")
    assert done.returncode == 1 and "d.png' failed in crops" in done.stderr, done.stderr
    assert "4 photos downloaded" in done.stdout

    shutil.copy(SAMPLES / "coffee.png", photos / "d.png")
    done = run_example("embeddings.py", "photos")
    assert done.returncode == 0 and "1 photos downloaded" in done.stdout, done.stderr
    with np.load(tmp_path / "embeddings.npz") as saved:
        assert saved["names"].tolist() == ["a cat.png", "b.png", "c.jpg", "d.png"]
        cat, copy, rocket, _ = saved["vectors"]
    assert cat.shape == (9, 128)
    assert np.allclose(cat, copy, atol=1e-4) and not np.allclose(cat, rocket, atol=0.1)
