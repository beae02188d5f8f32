import pytest

import mpqueue

CONFIG = """\
store: data/jobs.db
queues:
  high: 3
  default: 1

retries: 2
time_limit: 1.5
redact: [password]
breaker: {failures: 7}
middleware: operator:or_
validators:
  allow: [resize, crop]
  max_args: 1
"""


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: ("\n\n" + text.replace("\n", "\n\n").rstrip()).encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["clean", "BOM and CRLF", "blank lines", "UTF-16"],
)
def test_a_file_gives_its_settings_however_it_was_saved(tmp_path, save):
    (tmp_path / "data").mkdir()
    (tmp_path / "mpqueue.yml").write_bytes(save(CONFIG))
    with mpqueue.JobQueue.from_config(tmp_path / "mpqueue.yml") as jobs:
        settings = jobs.consumer.client.settings
        assert (settings.queues, settings.retries, settings.time_limit) == ({"high": 3, "default": 1}, 2, 1.5)
        assert (settings.redact, settings.breaker.failures) == (["password"], 7)
        assert [function.__name__ for function in settings.middleware] == ["or_"]
        jobs.push("crop", 1)
        for call in [("other",), ("crop", 1, 2)]:
            with pytest.raises(mpqueue.JobRejected):
                jobs.push(*call)
    with mpqueue.JobQueue(tmp_path / "data" / "jobs.db") as same:
        assert same.stats().todo == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("retrys: 3", "unknown key 'retrys'"),
        ("breaker: {cooldwn: 3}", "unknown key 'cooldwn' in breaker"),
        ("validators: {deny: x}", "unknown key 'deny' in validators"),
        ("retries: many", "retries must be an integer, got 'many'"),
        ("middleware: nowhere:f", "middleware takes names like"),
        ("store: 5", "store must be a string"),
        ("- a", "got a list"),
        ("keep: 1\nstore: redis://:secret@h: x", "line 2"),
        ("keep: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_fault_is_named_and_makes_no_store(tmp_path, text, message):
    (path := tmp_path / "mpqueue.yml").write_text(text)
    with pytest.raises(ValueError, match=f"mpqueue.yml.*{message}") as caught:
        mpqueue.JobQueue.from_config(path)
    assert "secret" not in str(caught.value)
    assert list(tmp_path.iterdir()) == [path]
