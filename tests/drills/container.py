"""A fresh Debian host under a real systemd, in namespaces of its own and with no way to any network."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.processes import wait_for

PACKAGES = "systemd,dbus,python3-venv,nftables,sudo,iproute2,procps"
CGROUPS = Path("/sys/fs/cgroup")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def bootstrap(tree):
    subprocess.run(
        ["debootstrap", "--variant=minbase", f"--include={PACKAGES}", "bookworm", tree], check=True
    )


class Container:
    def __init__(self, init):
        self._enter = ["nsenter", "--target", str(init), "--all", "--root", "--wdns=/root"]

    def attempt(self, script, timeout=600):
        command = [*self._enter, "sh", "-ec", script]
        return subprocess.run(
            command,
            env={"PATH": PATH},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    def sh(self, script):
        done = self.attempt(script)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()


@contextmanager
def booted(tree, shared, work):
    with _child_cgroups(f"fl5g-drill-{psutil.Process().pid}") as cgroups:
        joining = "".join(f"echo $$ > {cgroup}/cgroup.procs; " for cgroup in cgroups)
        namespaces = ["--pid", "--mount", "--net", "--ipc", "--uts", "--cgroup", "--fork", "--kill-child"]
        boot = ["unshare", *namespaces, "sh", Path(__file__).with_name("boot.sh"), tree, shared, work]
        unshare = psutil.Popen(["sh", "-ec", joining + 'exec "$@"', "-", *boot], stdin=subprocess.DEVNULL)
        try:
            (init,) = wait_for(unshare.children)
            wait_for(lambda: init.name() == "systemd")
            container = Container(init.pid)
            wait_for(lambda: container.attempt("systemctl is-active multi-user.target").returncode == 0)
            yield container
        finally:
            for init in unshare.children():
                init.kill()  # it ends only after all else in its namespace has
            unshare.wait()


@contextmanager
def _child_cgroups(name):
    """Below this process's own, so that the container stays within whatever limits we have."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    unified = (CGROUPS / "cgroup.controllers").exists()
    mounts = {"": ""} if unified else {"": "unified", "name=systemd": "systemd", "memory": "memory"}
    cgroups = [CGROUPS / mount / own[key].lstrip("/") / name for key, mount in mounts.items()]
    for cgroup in cgroups:
        cgroup.mkdir()
    try:
        yield cgroups
    finally:
        for cgroup in cgroups:
            for file in sorted(cgroup.rglob("cgroup.procs"), key=lambda path: -len(path.parts)):
                file.parent.rmdir()
