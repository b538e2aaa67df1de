import dagserve as ds


def answer(source, *args, **options):
    with ds.Model(source, **options) as model:
        return model(*args)


def start(source, **options):
    with ds.Model(source, **options):
        pass
