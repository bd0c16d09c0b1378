"""Whom a restored coordinator lets in at its port."""

import shutil

import pytest

from fl5g_agent.federation import client
from tests.federation.test_gateway import activate, enrolled, key_of
from tests.fleet import Fleet


def test_no_station_is_let_in_until_the_operator_says_that_it_belongs(tmp_path):
    with Fleet(tmp_path) as fleet:
        kits = {name: enrolled(fleet, name) for name in ("north", "south")}
        fleet.command("backup", "--out", tmp_path / "backup")
        fleet.command("revoke", "north")
        shutil.rmtree(fleet.home)
        said = fleet.command("restore", tmp_path / "backup").stdout
        fleet.start_coordinator()
        for name, kit in kits.items():
            assert activate(fleet, key_of(kit))[0] == 401
            with pytest.raises(client.ContactError, match=f"keep the kit.*fl5g-coordinator admit {name}"):
                client.contact(kit)
        assert "north, south" in said and "fl5g-coordinator admit" in said
        assert (fleet.status()["stations"], fleet.status()["pending_stations"]) == ({}, ["north", "south"])
        assert "fl5g-coordinator admit south" in fleet.command("status").stdout

        fleet.command("admit", "south")
        fleet.command("revoke", "north")
        fleet.wait(lambda: activate(fleet, key_of(kits["south"]))[0] == 200)
        assert client.contact(kits["south"]).clock_problem == ""
        with pytest.raises(client.ContactError, match="revoked"):
            client.contact(kits["north"])
        assert (list(fleet.status()["stations"]), fleet.status()["pending_stations"]) == (["south"], [])
