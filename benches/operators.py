"""Where ONNX Runtime spends its time in a language model, by operator: operators.py MODEL.onnx…"""

import json
import sys
import tempfile
from collections import Counter, defaultdict

import numpy as np
import onnxruntime as ort

from common import THREADS
from language import make_feeds, make_short_feeds

RUNS = 15


def profile_operators(path: str, is_short: bool) -> None:
    with tempfile.TemporaryDirectory() as directory:
        options = ort.SessionOptions()
        options.intra_op_num_threads = THREADS
        options.enable_profiling = True
        options.profile_file_prefix = f"{directory}/profile"
        session = ort.InferenceSession(path, options)
        inputs = (make_short_feeds if is_short else make_feeds)(
            session, np.arange(1000, 1128)[None]
        )
        for _ in range(RUNS):
            session.run(None, inputs)
        with open(session.end_profiling()) as file:
            events = [event for event in json.load(file) if event["name"].endswith("kernel_time")]
    by_node = defaultdict(list)
    for event in events:
        by_node[event["args"]["op_name"], event["args"]["node_index"]].append(event["dur"])
    times: Counter[str] = Counter()
    for (op, _), durations in by_node.items():
        times[op] += int(np.median(durations[-RUNS:]))
    counts = Counter(op for op, _ in by_node)
    parts = ", ".join(f"{op} x{counts[op]} {time / 1e3:.2f}" for op, time in times.most_common(14))
    print(f"{path}, {'short' if is_short else 'long'}: {times.total() / 1e3:.1f} ms\n  {parts}")


if __name__ == "__main__":
    for path in sys.argv[1:]:
        profile_operators(path, is_short=False)
        profile_operators(path, is_short=True)
