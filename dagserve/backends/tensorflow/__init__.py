"""Runs TensorFlow's formats through its C API, without `import tensorflow`.

`files` reads a model into a MetaGraph, `endpoints` settles its inputs and outputs, `wiring` cuts the graph at them,
`state` finds what restores its variables and tables, `screening` refuses what cannot or must not run, `weights` keeps
large constants from being copied, and `predictor` puts these together. `signatures` loads all of them for a server.
`dtypes` and `tensor_protos` also serve TensorFlow Serving's protocol, where TensorFlow need not be installed.
"""
