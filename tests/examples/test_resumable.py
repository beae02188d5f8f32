import os

from PIL import Image

import mpqueue
from tests.jobs import eventually


def test_a_killed_run_resumes_and_finds_the_photos_that_look_alike(start_example, run_example, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    ramp = Image.linear_gradient("L").rotate(90)
    ramp.save(photos / "a.png")
    ramp.resize((90, 90)).save(photos / "b.jpg")
    ramp.rotate(180).save(photos / "c.png")
    os.mkfifo(photos / "d.png")  # reading it never ends, so the first run is still going when it is killed

    first = start_example("resumable.py", "photos")
    with mpqueue.JobQueue(tmp_path / "fingerprints.db") as jobs:
        eventually(lambda: jobs.stats().done == 3)
        first.kill()
        (photos / "d.png").unlink()
        ramp.rotate(180).save(photos / "d.png")
        done = run_example("resumable.py", "photos")
        assert [job.attempts for job in jobs.list()][:3] == [1, 1, 1]
    assert done.stdout == "alike: 'a.png', 'b.jpg'\nalike: 'c.png', 'd.png'\n4 photos read, 0 failed\n"
    assert "3 of 4 results" in done.stderr

    (photos / "a.png").write_text("no photo")
    done = run_example("resumable.py", "photos")
    assert (done.returncode, done.stdout) == (1, "alike: 'c.png', 'd.png'\n3 photos read, 1 failed\n")
    assert "a.png" in done.stderr
