"""The servers that the `serving` section loads, each as a process: `python -m tests.benchmarks.servers KIND ...`."""

import importlib
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import orjson

HOST = "127.0.0.1"


def quick_socket():
    """Where the system's congestion control is BBR, its pacing would add a fifth to a large message's time."""
    made = socket.socket()
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    return made


def _steps(model):
    import dagserve as ds
    from tests.benchmarks.served_steps import steps

    return {"mlp": ds.Model(model, batch=64), **steps()}


def dagserve(model, port, grpc_port):
    import dagserve as ds

    ds.serve(_steps(model), HOST, port, grpc_port).wait()


def uvicorn(model, port, grpc_port):
    import uvicorn

    import dagserve as ds

    uvicorn.run(ds.asgi(_steps(model)), host=HOST, port=port, access_log=False, log_level="error")


def mosec(model, port, grpc_port, library="orjson"):
    import mosec

    sys.argv[1:] = ["--address", HOST, "--port", str(port), "--log-level", "error"]
    server = mosec.Server()
    server.append_worker(MosecWorker, max_batch_size=64, max_wait_time=1, env=[{"MODEL": model, "JSON": library}])
    server.run()


def mosec_with_default_json(model, port, grpc_port):
    mosec(model, port, grpc_port, "json")


if "mosec" in "".join(sys.argv[1:2]) or "MODEL" in os.environ:  # Its workers import this module again.
    from mosec import Worker

    class MosecWorker(Worker):
        """The same requests and replies, around the signature."""

        def __init__(self):
            super().__init__()
            import tensorflow as tf

            self.loaded, self.constant = tf.saved_model.load(os.environ["MODEL"]), tf.constant
            self.loads = importlib.import_module(os.environ["JSON"]).loads
            self.signature = self.loaded.signatures["serving_default"]

        def deserialize(self, data):
            return self.loads(data)["inputs"][0]["data"]

        def forward(self, rows):
            return list(self.signature(x=self.constant(np.array(rows, np.float32)))["y"].numpy())

        def serialize(self, row):
            output = {"name": "y", "datatype": "FP32", "shape": [1, len(row)], "data": row}
            return orjson.dumps({"outputs": [output]}, option=orjson.OPT_SERIALIZE_NUMPY)


def floors(model, port, grpc_port):
    """A socket that takes a whole message of a given length and sends it back, and the same on grpcio."""
    import grpc

    class Echo(grpc.GenericRpcHandler):
        def service(self, details):
            return grpc.unary_unary_rpc_method_handler(lambda request, context: request)

    rpc = grpc.server(ThreadPoolExecutor(8), [Echo()], options=[("grpc.max_receive_message_length", -1)])
    rpc.add_insecure_port(f"{HOST}:{grpc_port}")
    rpc.start()
    with quick_socket() as listener:
        listener.bind((HOST, port))
        listener.listen()
        buffer = np.empty(2**29, np.uint8).data  # NumPy asks for huge pages, as in dagserve.
        while True:
            with listener.accept()[0] as client:
                while size := int.from_bytes(client.recv(8, socket.MSG_WAITALL)):
                    client.recv_into(buffer[:size], size, socket.MSG_WAITALL)
                    client.sendall(buffer[:size])


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
