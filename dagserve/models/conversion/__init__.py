"""Converting a model to another format, for `ds.convert` and for `backend=`."""
