import gzip

import pytest

import qrover as qr


def test_a_small_file_that_unpacks_to_a_huge_one_is_refused_early(tmp_path):
    (path := tmp_path / "model.csv.gz").write_bytes(gzip.compress(bytes(2**24)) * 40)
    with pytest.raises(qr.InputError, match="unpacks to over 128 MB"):
        qr.MDP.from_table(path)
