"""Many stations in one process, each making an agent's requests to a real gateway with a key of its own.

They keep an agent's timing and connections, but detect nothing, and all share one buffer of labels.
"""

import base64
import datetime
import http.client
import itertools
import random
import secrets
import threading
import time
from collections import Counter
from contextlib import closing

import msgspec
import numpy as np
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Message, Metadata
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_BASE_MULTIPLIER, HEARTBEAT_DEFAULT_INTERVAL
from flwr.common.serde import message_to_proto
from flwr.proto import fab_pb2, fleet_pb2, heartbeat_pb2, message_pb2, run_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_protobuf_utils import make_pull_object_fn_protobuf
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents, pull_objects
from flwr.supercore.primitives.asymmetric import sign_message
from msgspec import structs

from fl5g_agent.federation import syncer
from fl5g_agent.federation.trainer import SHORT_PERIOD
from fl5g_coordinator.enrolment import pki
from fl5g_coordinator.enrolment.registry import StationRegistry
from fl5g_shared.federation import check_in, messages, station, sync
from fl5g_shared.federation.flower import content_of, payload
from fl5g_shared.flows.schema import CLASSES
from fl5g_shared.net import Address
from tests.federation.relay import trusting

SUPERNODE_PAUSE = 3.0  # after it is told that there is no message
TIMEOUT, KEEP_ALIVE = 30.0, 5.0  # a SuperNode's
LEAST_FACTOR = 0.5  # by which a station scales the shared update


class Refused(Exception):
    """The gateway's answer was not 200."""


class SharedAnswers:
    """One real station answers each distinct request once, and every light station sends that answer.

    Each scales a trained update by a factor of its own. Flower would store and carry equal ones only once.
    """

    def __init__(self, state):
        self.state = state
        self._lock = threading.Lock()
        self._request = self._reply = None

    def answer(self, request, factor):
        with self._lock:
            if request != self._request:
                self._request, self._reply = request, station.answer(request, self.state)
            data = self._reply
        reply = messages.decode_reply(data)
        if not isinstance(reply, messages.TrainReply) or reply.weights is None:
            return data
        given = messages.decode_request(request).model.weights
        scaled = {name: one + np.float32(factor) * (reply.weights[name] - one) for name, one in given.items()}
        return messages.encode(structs.replace(reply, weights=scaled))


class LightFleet:
    """Enrols the stations, and runs them until it is closed. `failures` counts the requests that failed."""

    def __init__(self, fleet, count, state):
        self.address, self.tls = Address.parse(fleet.address), trusting(fleet)
        self.answers, self.failures = SharedAnswers(state), Counter()
        self.closed = threading.Event()
        self.release = check_in.this_version()
        registry = StationRegistry(fleet.home)
        self.stations = [LightStation(self, f"light-{number:03}", registry) for number in range(count)]

    def start(self, *jobs):
        """Start these methods of LightStation at every station, each on a thread of its own."""
        for one in self.stations:
            for job in jobs:
                threading.Thread(target=self._repeat, args=(job, one), daemon=True).start()

    def connection(self):
        return http.client.HTTPSConnection(*self.address, timeout=TIMEOUT, context=self.tls)

    def close(self):
        self.closed.set()

    def _repeat(self, job, one):
        """A job makes its requests, and returns the pause before its next turn."""
        pause = random.uniform(0, SUPERNODE_PAUSE)
        with closing(self.connection()) as kept:
            while not self.closed.wait(pause):
                try:
                    pause = job(one, kept)
                except (Refused, OSError, http.client.HTTPException) as error:
                    self.failures[f"{job.__name__}: {error!r}"] += 1
                    kept.close()
                    pause = SUPERNODE_PAUSE


class LightStation:
    def __init__(self, fleet, name, registry):
        self.name, self._fleet = name, fleet
        (private, public), self._token = pki.new_station_key(), secrets.token_hex(32)
        registry.add(name, public, self._token)
        self._key, self._public_key = load_ssh_private_key(private.encode(), None), public.encode()
        self._factor = random.Random(name).triangular(LEAST_FACTOR, 1)
        self._node = self._run_id = self._version = None
        self._started = time.time()
        self._second = fleet.connection()  # a SuperNode fetches a message's parts on two
        self.unreported = []  # incidents
        self.answered = 0
        self.policy = sync.PolicyState()

    def check_in(self, connection):
        labels = self._fleet.answers.state.labels()
        counts = dict(zip(CLASSES, labels.counts, strict=True))
        report = check_in.CheckIn(self._fleet.release, counts, labels.revision, self._version)
        with closing(connection):
            reply = self._post_json(connection, check_in.PATH, report, check_in.CheckInReply)
        return SHORT_PERIOD if reply.training else check_in.PERIOD

    def sync(self, connection):
        incidents = tuple(self.unreported[: sync.MAX_INCIDENTS])
        health = sync.Health(
            self._started, int(1000 * (time.time() - self._started)), 0, 0, self._version or 0
        )
        request = sync.SyncRequest(health, self.policy, incidents)
        reply = self._post_json(connection, sync.PATH, request, sync.SyncReply)
        del self.unreported[: len(incidents)]
        if reply.policy:
            self.policy = sync.PolicyState(reply.policy.digest, reply.policy.version)
        return syncer.PAUSE if incidents and self.unreported else sync.PERIOD

    def heartbeat(self, connection):
        if self._node is None:
            return SUPERNODE_PAUSE
        request = heartbeat_pb2.SendNodeHeartbeatRequest(
            node=self._node, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
        )
        with closing(connection):
            self._call(connection, "send-node-heartbeat", request)
        return HEARTBEAT_DEFAULT_INTERVAL * HEARTBEAT_BASE_MULTIPLIER

    def supernode(self, connection):
        if self._node is None:
            request = fleet_pb2.ActivateNodeRequest(
                public_key=self._public_key, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
            )
            activated = self._call(connection, "activate-node", request, fleet_pb2.ActivateNodeResponse)
            self._node = Node(node_id=activated.node_id)
        request = fleet_pb2.PullMessagesRequest(node=self._node)
        pulled = self._call(connection, "pull-messages", request, fleet_pb2.PullMessagesResponse)
        if not pulled.messages_list:
            self._second.close()
            return SUPERNODE_PAUSE
        asked = pulled.messages_list[0].metadata
        if asked.run_id != self._run_id:
            self._join_run(connection, asked.run_id)
        self._second.close()
        request = self._receive(connection, pulled.message_object_trees[0])
        received = time.monotonic()
        answer = self._fleet.answers.answer(request, self._factor)
        if time.monotonic() - received > KEEP_ALIVE:
            connection.close()
        self._send(connection, asked, answer)
        self.answered += 1
        if isinstance(reply := messages.decode_reply(answer), messages.DeployReply):
            self._version = reply.status.version
        return 0

    def _join_run(self, connection, run_id):
        request = run_pb2.GetRunRequest(node=self._node, run_id=run_id)
        run = self._call(connection, "get-run", request, run_pb2.GetRunResponse).run
        self._call(
            connection,
            "get-fab",
            fab_pb2.GetFabRequest(node=self._node, hash_str=run.fab_hash, run_id=run_id),
        )
        self._run_id = run_id

    def _receive(self, connection, tree):
        connections = itertools.cycle([connection, self._second])
        pull = make_pull_object_fn_protobuf(
            lambda request: self._call(
                next(connections), "pull-object", request, message_pb2.PullObjectResponse
            ),
            self._node,
            self._run_id,
        )
        ids = [one.object_id for one in objects.iterate_object_tree(tree)]
        contents = pull_objects(ids, pull, max_concurrent_pulls=1)
        confirmation = message_pb2.ConfirmMessageReceivedRequest(
            node=self._node, run_id=self._run_id, message_object_id=tree.object_id
        )
        self._call(connection, "confirm-message-received", confirmation)
        return payload(inflate_object_from_contents(tree.object_id, contents))

    def _send(self, connection, asked, answer):
        now = time.time()
        metadata = Metadata(
            *(asked.run_id, "", asked.dst_node_id, asked.src_node_id, asked.message_id, asked.group_id),
            *(now, asked.created_at + asked.ttl - now, asked.message_type),
        )
        reply = Message(content=content_of(answer), metadata=metadata)
        with objects.no_object_id_recompute():
            metadata.__dict__["_message_id"] = reply.object_id
            tree, parts = objects.get_object_tree(reply), objects.get_all_nested_objects(reply)
        request = fleet_pb2.PushMessagesRequest(
            node=self._node,
            messages_list=[message_to_proto(remove_content_from_message(reply))],
            message_object_trees=[tree],
        )
        pushed = self._call(connection, "push-messages", request, fleet_pb2.PushMessagesResponse)
        for object_id in pushed.objects_to_push:
            request = message_pb2.PushObjectRequest(
                node=self._node,
                run_id=self._run_id,
                session_id=pushed.session_id,
                object_id=object_id,
                object_content=parts[object_id].deflate(),
            )
            self._call(connection, "push-object", request)

    def _call(self, connection, name, request, reply_type=None):
        now = datetime.datetime.now(datetime.UTC).isoformat()
        headers = {
            "content-type": "application/protobuf",
            "flwr-public-key": base64.b64encode(self._public_key),
            "flwr-timestamp": now,
            "flwr-signature": base64.b64encode(sign_message(self._key, now.encode())),
        }
        body = _post(connection, f"/v1/fleet/{name}", request.SerializeToString(), headers)
        return reply_type and reply_type.FromString(body)

    def _post_json(self, connection, path, request, reply_type):
        headers = {"authorization": f"Bearer {self._token}"}
        return msgspec.json.decode(
            _post(connection, path, msgspec.json.encode(request), headers), type=reply_type
        )


def _post(connection, path, body, headers):
    connection.request("POST", path, body, headers)
    response = connection.getresponse()
    content = response.read()
    if response.status != 200:
        raise Refused(path, response.status)
    return content
