"""Runs cells on a real Jupyter kernel: a JSON list of cells on stdin, and what each showed on stdout.

The kernel is interrupted, as by the stop button, once a cell has printed INTERRUPT ME.
"""

import json
import sys

from jupyter_client import KernelManager


def run(manager, client, cell):
    shown = {"stdout": "", "stderr": "", "display": "", "error": None}

    def collect(message):  # gets only the messages that belong under this cell
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            shown[content["name"]] += content["text"]
            if "INTERRUPT ME" in content["text"]:
                manager.interrupt_kernel()
        elif kind in ("display_data", "update_display_data", "execute_result"):
            shown["display"] += content["data"]["text/plain"]
        elif kind == "error":
            shown["error"] = f"{content['ename']}: {content['evalue']}"

    client.execute_interactive(cell, output_hook=collect, stop_on_error=False, allow_stdin=False, timeout=30)
    return shown


if __name__ == "__main__":
    manager = KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel(stdout=sys.stderr)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=60)
        print(json.dumps([run(manager, client, cell) for cell in json.load(sys.stdin)]))
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
