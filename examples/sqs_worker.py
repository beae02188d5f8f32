"""Consume an Amazon SQS queue of whole numbers, and print the prime factors of each.

    python examples/sqs_worker.py QUEUE_URL

boto3 finds the credentials and the region as usual. On Ctrl-C or SIGTERM a worker that is polling stops at
once, and one that has begun a message finishes it and deletes it.
"""

import argparse
import logging
from functools import partial

import boto3

import mpqueue


def factorise(number: int) -> list[int]:
    factors, divisor = [], 2
    while divisor * divisor <= number:
        if number % divisor:
            divisor += 1
        else:
            factors.append(divisor)
            number //= divisor
    return [*factors, number]


def consume(queue_url: str, endpoint_url: str | None, worker) -> None:
    sqs = boto3.client("sqs", endpoint_url=endpoint_url)  # here, so that each worker has its own connections
    while True:
        # A stop interrupts this poll. SQS hands out again whatever was not deleted, so nothing is lost.
        reply = sqs.receive_message(QueueUrl=queue_url, WaitTimeSeconds=20)
        for message in reply.get("Messages", []):
            if not message["Body"].isdecimal():
                # It stays in the queue, whose redrive policy can move it to a dead-letter queue.
                logging.warning("expected a whole number, got %.80r", message["Body"])
                continue
            with mpqueue.critical(f"message {message['MessageId']}"):
                factors = factorise(int(message["Body"]))
                print(f"{message['Body']} = {' * '.join(map(str, factors))}", flush=True)
                sqs.delete_message(QueueUrl=queue_url, ReceiptHandle=message["ReceiptHandle"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("queue_url")
    parser.add_argument("--endpoint-url", help="another server than Amazon's, such as a local one")
    parser.add_argument("--workers", type=int, help="default: one for each core")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(levelname)s %(message)s")

    work = partial(consume, arguments.queue_url, arguments.endpoint_url)
    with mpqueue.Service(work, max_workers=arguments.workers, grace=25) as service:
        service.wait()


if __name__ == "__main__":
    main()
