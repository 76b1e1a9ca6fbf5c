"""The settings that the releases had by default, under which a configuration still has the id that they gave it."""

OF_LOADERS = {
    "webdataset": {"loader.shard_size": 500},
    "squirrel": {"loader.shard_size": 500},
    "hub": {"loader.shard_size": 1000},
    "mosaic": {"loader.shard_size": 1000},
    "litdata": {"loader.shard_size": 1000, "loader.item_shuffle_window": 256},
    "huggingface": {"loader.shard_size": 1000, "loader.streaming": True},
    "spdl": {"loader.upsample_chroma": None},
}


def with_released_defaults(config):
    keys = dict(OF_LOADERS.get(config.loader.name, {}))
    keys |= {"decoder": "pil"} if config.decoder == "native" else {}
    keys |= {"model.overlap": None} if config.model.name == "emulated" else {}
    return config.with_keys(keys)
