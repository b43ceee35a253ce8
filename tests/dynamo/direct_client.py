"""A client of Dynamo's runtime with no frontend: `python -m tests.dynamo.direct_client ENDPOINT FILE`.

The file has a JSON list of requests, and each is replaced by the list of its chunks.
"""

import asyncio
import json
import sys
from pathlib import Path


async def main(endpoint, path):
    from dynamo.runtime import DistributedRuntime

    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    client = await runtime.endpoint(endpoint).client()
    await client.wait_for_instances()
    bodies = json.loads(path.read_text())
    answers = [[chunk.data() async for chunk in await client.generate(body)] for body in bodies]
    path.write_text(json.dumps(answers))
    runtime.shutdown()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], Path(sys.argv[2])))
