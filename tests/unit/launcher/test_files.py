import os

import pytest

from torchpass_launcher.files import writing


def test_an_exclusive_write_tells_its_own_link_from_anothers(tmp_path, mocker):
    link = os.link

    def sent_twice(draft, path):  # As NFS does when the first answer is lost.
        link(draft, path)
        link(draft, path)

    mocker.patch("os.link", sent_twice)
    with writing(tmp_path / "claim", is_exclusive=True) as file:
        file.write(b"first")
    with pytest.raises(FileExistsError), writing(tmp_path / "claim", is_exclusive=True) as file:
        file.write(b"second")

    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]
