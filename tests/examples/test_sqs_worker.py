import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection

import psutil
import pytest

SLOW_PRIME = 100_000_000_000_031  # trial division takes about a second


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
    return lambda workers: start_example("sqs_worker.py", queue.url, *options, workers, env=environment)


def test_messages_are_handled_and_a_stop_interrupts_the_poll(queue, start_worker):
    for body in (12, "twelve", 97, 1001):
        queue.send(body)
    worker = start_worker(2)
    while queue.counts() != (0, 1):
        assert worker.poll() is None, worker.stderr.read()
        time.sleep(0.05)
    lines = {worker.stdout.readline() for _ in range(3)}
    assert lines == {"12 = 2 * 2 * 3\n", "97 = 97\n", "1001 = 7 * 11 * 13\n"}
    assert "got 'twelve'" in worker.stderr.readline()
    os.killpg(worker.pid, signal.SIGTERM)
    assert worker.communicate(timeout=15) == ("", "")  # a poll lasts 20 s
    assert worker.returncode == 0


def test_a_stop_lets_a_message_that_was_begun_finish(queue, start_worker):
    queue.send(SLOW_PRIME)
    queue.send(6)
    worker = start_worker(1)
    while queue.counts() != (1, 1):
        assert worker.poll() is None, worker.stderr.read()
        time.sleep(0.01)
    # moto counts the message as taken before the worker has it, so wait until the worker computes.
    family = psutil.Process(worker.pid).children(recursive=True)
    taken_at = sum(process.cpu_times().user for process in family)
    while sum(process.cpu_times().user for process in family) < taken_at + 0.1:
        time.sleep(0.005)
    os.killpg(worker.pid, signal.SIGTERM)
    assert worker.communicate(timeout=30) == (f"{SLOW_PRIME} = {SLOW_PRIME}\n", "")
    assert queue.counts() == (1, 0)
