def test_the_ball_is_found_in_every_frame(run_example):
    done = run_example("frames.py", "--frames", 12)
    assert (done.returncode, done.stderr) == (0, "")
    wanted = [f"frame {index}: the ball is at {100 + 60 * index}, {100 + 30 * index}" for index in range(12)]
    assert done.stdout.splitlines()[:-1] == wanted
