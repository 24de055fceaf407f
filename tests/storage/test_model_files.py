"""The model file format."""

import numpy as np
import pytest

from voxmill.errors import InputError
from voxmill.storage.model_files import pack_model, unpack_model

VALUES = np.arange(5 * 6 * 7, dtype=np.int16).reshape(5, 6, 7) // 100


def test_model_file_round_trips_or_is_refused():
    packed = pack_model("ct", {"size": 3}, {"a/b": VALUES})

    def read(content, kind="ct"):
        return unpack_model(content, "my-model", kind, lambda d, a: (d["size"], a["a/b"].tolist()))

    assert read(packed) == (3, VALUES.tolist())
    with pytest.raises(InputError, match="my-model: is a model for ct, not for audio"):
        read(packed, "audio")
    with pytest.raises(InputError, match="format 2: upgrade"):
        read(pack_model("ct", {"format": 2}, {}))
    for offset in range(len(packed)):
        try:
            assert read(
                packed[:offset] + bytes([packed[offset] ^ 0x10]) + packed[offset + 1 :]
            ) == read(packed)
        except InputError as error:
            assert str(error).startswith("my-model: ")
