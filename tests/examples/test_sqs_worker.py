import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection

import pytest

# A message that has been begun goes on only once the stop has been there for a moment.
HELD = """
    import contextlib, os, time, mpqueue
    from mpqueue._worker.context import stopping

    @contextlib.contextmanager
    def held(status, critical=mpqueue.critical):
        with critical(status):
            os.mkdir("begun")
            while not stopping():
                time.sleep(0.005)
            time.sleep(0.6)
            yield

    mpqueue.critical = held
"""


@pytest.fixture(scope="module")
def moto(tmp_path_factory):
    """The address of moto's server, which stands in for SQS on loopback."""
    log = tmp_path_factory.mktemp("moto") / "log"
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", "0"]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            while not (found := re.search(r"Running on http://(127\.0\.0\.1:\d+)\s", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.05)
            yield found[1]
        finally:
            server.kill()


class Queue:
    def __init__(self, address, name):
        self.address = address
        self.url = self.call("CreateQueue", QueueName=name)["QueueUrl"]

    def call(self, action, **parameters):
        headers = {
            "X-Amz-Target": f"AmazonSQS.{action}",
            "Content-Type": "application/x-amz-json-1.0",
            "Authorization": "AWS4-HMAC-SHA256 Credential=testing/20200101/us-east-1/sqs/aws4_request",
        }
        with closing(HTTPConnection(self.address, timeout=30)) as connection:
            connection.request("POST", "/", json.dumps(parameters), headers)
            return json.load(connection.getresponse())

    def send(self, body):
        self.call("SendMessage", QueueUrl=self.url, MessageBody=str(body))

    def counts(self):
        """How many messages wait, and how many were taken and not deleted."""
        found = self.call("GetQueueAttributes", QueueUrl=self.url, AttributeNames=["All"])["Attributes"]
        return int(found["ApproximateNumberOfMessages"]), int(found["ApproximateNumberOfMessagesNotVisible"])


@pytest.fixture
def queue(moto, tmp_path):
    return Queue(moto, tmp_path.name)


@pytest.fixture
def start_worker(start_example, queue):
    # With these, boto3 looks for no credentials and contacts nothing but the endpoint.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }
    options = ["--endpoint-url", f"http://{queue.address}", "--workers"]
    return lambda script, workers: start_example(script, queue.url, *options, workers, env=environment)


def test_messages_are_handled_and_a_stop_interrupts_the_poll(queue, start_worker):
    for body in (12, "twelve", 97, 1001):
        queue.send(body)
    worker = start_worker("sqs_worker.py", 2)
    while queue.counts() != (0, 1):
        assert worker.poll() is None, worker.stderr.read()
        time.sleep(0.05)
    lines = {worker.stdout.readline() for _ in range(3)}
    assert lines == {"12 = 2 * 2 * 3\n", "97 = 97\n", "1001 = 7 * 11 * 13\n"}
    assert "got 'twelve'" in worker.stderr.readline()
    os.killpg(worker.pid, signal.SIGTERM)
    assert worker.communicate(timeout=15) == ("", "")  # a poll lasts 20 s
    assert worker.returncode == 0


def test_a_stop_lets_a_message_that_was_begun_finish(queue, start_worker, patched, tmp_path):
    queue.send(97)
    queue.send(6)
    worker = start_worker(patched("sqs_worker.py", HELD), 1)
    while not (tmp_path / "begun").exists():
        assert worker.poll() is None, worker.stderr.read()
        time.sleep(0.01)
    os.killpg(worker.pid, signal.SIGTERM)
    assert worker.communicate(timeout=30) == ("97 = 97\n", "")
    assert queue.counts() == (1, 0)
