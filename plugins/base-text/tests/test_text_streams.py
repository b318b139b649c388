"""Reading a data set as a stream."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from rcp_text.records import BadRecords, Records
from rcp_text.streams import Bookmark, Shard


def test_threads_that_read_one_stream_lose_no_record(tmp_path):
    texts = [f"text {number}" for number in range(20)]
    (tmp_path / "train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    (shard,) = Shard.streamed(*Records.find("train", f"hf://{tmp_path}:train"))

    def read(start):
        return [text for _, text in shard.texts(["text"], Bookmark(start), BadRecords(0, print))]

    starts, usual = [0, 7, 15] * 100, sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(read, starts)) == [texts[start:] for start in starts]
    finally:
        sys.setswitchinterval(usual)
