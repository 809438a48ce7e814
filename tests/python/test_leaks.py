"""What must not get out through the package: secrets in URLs, terminal escapes and private files."""

import pathlib

import numpy
import pytest
import reslice

URL = "s3://ID:very/hush@bucket/key"


@pytest.mark.parametrize("url", [URL, pathlib.Path(URL)])
def test_no_exception_repeats_the_secret_of_a_url(url, tmp_path):
    for call in (
        lambda: reslice.inspect(url),
        lambda: reslice.inspect(tmp_path, tag=str(url)),
        lambda: reslice.convert(tmp_path, tmp_path / "out", assets=url),
        lambda: reslice.save({"w": numpy.ones(2)}, url),
    ):
        with pytest.raises(reslice.Error, match="credentials") as raised:
            call()
        assert "hush" not in str(raised.value)


def test_an_exception_holds_no_terminal_escape(tmp_path):
    with pytest.raises(reslice.NotFoundError, match="red") as raised:
        reslice.inspect(tmp_path / "\x1b[31mred")
    assert "\x1b" not in str(raised.value)


def test_saving_over_a_private_file_keeps_it_private(tmp_path):
    file = tmp_path / "w.safetensors"
    file.touch(0o600)
    reslice.save({"w": numpy.ones(2)}, file, force=True)
    assert file.stat().st_mode & 0o777 == 0o600
