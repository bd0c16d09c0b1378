import pytest

from fl5g_agent.subscribers.listing import NOBODY, Entry, read_listing
from fl5g_agent.subscribers.sessions import address_key
from fl5g_shared.errors import ConfigError


def read(tmp_path, content):
    (tmp_path / "s.csv").write_bytes(content)
    return read_listing(tmp_path / "s.csv")


@pytest.mark.parametrize(
    "content",
    [
        b"subscriber,address,teid,dnn\n00101,10.0.0.1,0x2a,iot\n",
        b"\xef\xbb\xbfIMSI;UE IP;TEID;APN;Note;;\r\n00101;10.0.0.1;42;iot;x;;\r\n;;;;;;\r\n",
        b'\n"SUPI", "Address",teid,dnn\r"imsi-00101", 10.0.0.1/32 ,0X0000002A,iot',
        b"dnn\tteid\tip\tsubscriber\niot\t42\t10.0.0.1\t00101\niot\t42\t10.0.0.1\t00101\n",
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == dict.fromkeys(
        [address_key("10.0.0.1"), ("", 42)], Entry("00101", "iot", 42)
    )


def test_an_address_of_two_subscribers_is_nobodys(tmp_path):
    listing = read(tmp_path, b"imsi,ip\n1,2001:DB8::/64\n2,2001:db8::5\n1,2001:db8::6\n")
    assert listing == {address_key("2001:db8::9"): NOBODY}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "line 1: the header"),
        (b"99970,10.0.0.1\n", "line 1: the header"),
        (b"imsi,supi,ip\n", "more than one column"),
        (b"imsi,ip\n9.9970E+14,10.0.0.1\n", "line 2: a spreadsheet has rounded"),
        (b"imsi,ip\n10.0.0.1,99970\n", "an address must"),
        (b"imsi,ip\n99970,10.0.0.0/24\n", "an address must"),
        (b"imsi,teid\n99970,00000010\n", "write a TEID"),
        (b"imsi,teid\n99970,1,024\n", "more cells"),
        ("imsi,teid\n99970,1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_without_quoting_a_subscriber(tmp_path, content, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        read(tmp_path, content)
    assert "9970" not in str(refusal.value).removeprefix(str(tmp_path))
