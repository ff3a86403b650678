import hmac
import json
import math
import subprocess
import sys
import threading
from base64 import urlsafe_b64encode
from datetime import UTC, datetime
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from joserfc import jws, jwt
from joserfc.jwk import ECKey, KeySet
from pydantic import BaseModel

from counterfoil.credentials import (
    Claims,
    Grant,
    Issuer,
    Keys,
    OneOf,
    Principal,
    Range,
    Scope,
    Token,
    TokenError,
    Verifier,
)

NOW = 1_900_000_000.25
KINDS = {"get": {"order_id": "integer"}, "refund": {"order_id": "integer", "amount": "decimal"}, "note": {}}
ANN = Principal("user:ann", {"read", "refund"}, "north")
ARGUMENTS = {"order_id": 7, "amount": "12.50"}
ROOT = Grant.root("g1", "supervisor", KINDS, depth=3)
CLERK = ROOT.child("g2", "clerk", KINDS).narrow(
    Scope(
        arguments={"order_id": OneOf([7, 8]), "refund.amount": Range(max=100)},
        ttl=30,
        max_calls=5,
        max_tokens=900,
        totals={"amount": 500},
    ),
    KINDS,
    NOW,
    strict=True,
)
PRIVATE = ECKey.generate_key("P-256")
KEYS = Keys.from_pem(PRIVATE.as_pem(private=True))
ISSUER = Issuer(KEYS)
SERVICE = Verifier(KEYS.jwks(), audience="payments")


def root_token(issuer=ISSUER, now=NOW):
    return issuer.mint(ANN, ROOT, task="run-1", permissions=ANN.permissions, now=now)


def clerk_token():
    return ISSUER.exchange(root_token(), CLERK, permissions=ANN.permissions, now=NOW)


def call_token(parent=None, issuer=ISSUER, **changes):
    call = {"audience": "payments", "call_id": "c1", "tool": "refund", "permission": "refund", "now": NOW}
    return issuer.for_call(parent or clerk_token(), **{"arguments": ARGUMENTS, **call, **changes})


def refusal(action, *args, **kwargs):
    with pytest.raises(TokenError) as caught:
        action(*args, **kwargs)
    return caught.value


def b64(data):
    return urlsafe_b64encode(data).rstrip(b"=").decode()


def test_three_levels_down_a_token_shows_the_chain_and_is_narrower():
    token, grant = clerk_token(), CLERK
    for id, agent in [("g3", "helper"), ("g4", "intern")]:
        grant = grant.child(id, agent, {"get"})
        token = ISSUER.exchange(token, grant, permissions=["read"], now=NOW + 5)
    claims = ISSUER.verify(token, now=NOW + 5)
    assert claims.agents == ("supervisor", "clerk", "helper", "intern")
    assert (claims.sub, claims.tenant, claims.task, claims.grant) == ("user:ann", "north", "run-1", "g4")
    assert (claims.scope, claims.depth, claims.exp) == ("read", 0, 1_900_000_030)
    assert claims.tools == {"get": {"order_id": OneOf([7, 8])}}
    assert Claims.model_validate_json(claims.model_dump_json()) == claims


def test_an_independent_library_verifies_our_tokens():
    token = call_token()
    decoded = jwt.decode(token.text, KeySet.import_key_set(KEYS.jwks()), algorithms=["ES256"])
    essential = {"essential": True}
    jwt.JWTClaimsRegistry(now=int(NOW), exp=essential, aud={**essential, "value": "payments"}).validate(
        decoded.claims
    )
    assert decoded.header == {"alg": "ES256", "kid": KEYS.kid, "typ": "at+jwt"}
    assert decoded.claims == {
        "iss": "counterfoil",
        "aud": "payments",
        "sub": "user:ann",
        "client_id": "counterfoil#supervisor",
        "tenant": "north",
        "act": {"sub": "clerk", "act": {"sub": "supervisor"}},
        "scope": "refund",
        "authorization_details": [{"type": "call", "actions": ["refund"], "arguments": ARGUMENTS}],
        "grant": "g2",
        "task": "run-1",
        "call": "c1",
        "depth": 0,
        "iat": 1_900_000_000,
        "exp": 1_900_000_030,
        "jti": token.claims.jti,
    }


@pytest.mark.parametrize("user", [None, Principal("supervisor")], ids=["no user", "named like the agent"])
def test_every_token_has_the_claims_that_rfc_9068_requires(user):
    root = ISSUER.mint(user, ROOT, task="t", permissions=["refund"], now=NOW)
    clerk = ISSUER.exchange(root, CLERK, permissions=["refund"], now=NOW)
    call = ISSUER.for_call(
        clerk, audience="payments", call_id="c", tool="refund", arguments=ARGUMENTS, permission=None, now=NOW
    )
    for token in root, clerk, call:
        signed = jwt.decode(token.text, KeySet.import_key_set(KEYS.jwks()), algorithms=["ES256"]).claims
        assert {"iss", "exp", "aud", "sub", "client_id", "iat", "jti"} <= signed.keys()
        assert signed["client_id"] == "counterfoil#supervisor"
        assert signed["sub"] == ("supervisor" if user else "counterfoil#supervisor")
        claims = Verifier(KEYS.jwks(), audience=token.claims.aud).verify(token.text, now=NOW)
        assert (claims, claims.sub) == (token.claims, user and "supervisor")


def test_a_token_from_before_client_id_still_verifies():
    older = call_token().claims.model_dump_json(exclude={"client_id"})
    header = {"alg": "ES256", "kid": KEYS.kid, "typ": "at+jwt"}
    text = jws.serialize_compact(header, older, ECKey.import_key(KEYS._signer().pem()))
    claims = Verifier(KEYS.jwks(), audience="payments").verify(text, tool="refund", now=NOW)
    assert (claims.sub, claims.client_id) == ("user:ann", None)


@pytest.mark.parametrize(
    "wider",
    [
        {"tools": {"note": {}}},
        {"tools": {"get": {}}},
        {"tools": {"get": {"order_id": OneOf([7, 9])}}},
        {"tools": {"refund": {"order_id": OneOf([7]), "amount": Range(max=101)}}},
        {"depth": 2},
        {"max_calls": 6},
        {"max_calls": None},
        {"max_tokens": 901},
        {"totals": {}},
        {"totals": {"amount": Decimal("500.01")}},
        {"parent": "g1"},
        {"parent": None},
        {"id": "g2"},
    ],
)
def test_a_widening_exchange_is_refused(wider):
    parent, child = clerk_token(), CLERK.child("g3", "helper", KINDS)
    ISSUER.exchange(parent, child, permissions=[], now=NOW)
    error = refusal(ISSUER.exchange, parent, child.model_copy(update=wider), permissions=[], now=NOW)
    assert error.reason == "widening"


@pytest.mark.parametrize("permission", ["admin", "*:*:*", "read refund"])
def test_an_exchange_gains_no_permission(permission):
    assert (
        refusal(ISSUER.exchange, root_token(), CLERK, permissions=[permission], now=NOW).reason == "widening"
    )


def test_a_permission_is_never_read_as_another():
    permissions = {"read admin", "100%20", "订单:读", 'a"b'}
    claims = ISSUER.mint(None, ROOT, task="t", permissions=permissions, now=NOW).claims
    assert claims.permissions == permissions and not claims.has("admin")
    assert len(claims.scope.split(" ")) == 4 and "sub" not in claims.model_dump()


def test_a_childs_token_cannot_be_minted():
    assert "exchange" in str(refusal(ISSUER.mint, ANN, CLERK, task="t", permissions=[], now=NOW))


def test_a_child_never_outlives_its_parents_token():
    endless = CLERK.child("g3", "helper", KINDS).model_copy(update={"expires_at": None})
    parent = clerk_token()
    assert ISSUER.exchange(parent, endless, permissions=[], now=NOW + 29).claims.exp == parent.claims.exp
    assert refusal(ISSUER.exchange, parent, endless, permissions=[], now=NOW + 30).reason == "expired"


@pytest.mark.parametrize("left", [0.001, 0.5, 0.75, 0.9, 1, 59.9, 1000])
def test_a_token_for_a_live_grant_is_live_and_ends_with_it(left):
    grant = ROOT.narrow(Scope(ttl=left), KINDS, NOW, strict=True)
    token = ISSUER.mint(ANN, grant, task="t", permissions=[], now=NOW)
    assert Issuer(KEYS).verify(token, now=NOW).exp <= NOW + min(left, 60)
    for late in (token.claims.exp, math.nan):
        assert refusal(ISSUER.verify, token, now=late).reason == "expired"
    assert refusal(ISSUER.mint, ANN, grant, task="t", permissions=[], now=NOW + left).reason == "expired"


def test_claims_cannot_be_swapped_under_a_signature():
    swapped = Token(clerk_token().text, root_token().claims)
    assert "not those that were signed" in str(refusal(ISSUER.verify, swapped, now=NOW))
    assert "not in this ring" in str(refusal(Issuer(Keys.generate()).verify, root_token(), now=NOW))


def test_a_tokens_text_is_not_in_its_repr():
    token = root_token()
    assert token.text[-20:] not in f"{token} {token!r} {token.claims.model_dump_json()}"


def test_a_calls_token_is_good_for_nothing_else():
    token = call_token()
    refusal(ISSUER.verify, token, now=NOW)
    refusal(ISSUER.exchange, token, CLERK.child("g3", "helper", ()), permissions=[], now=NOW)
    refusal(call_token, token)
    refusal(call_token, audience="counterfoil")
    assert 'not "payments"' in str(refusal(SERVICE.verify, clerk_token().text, now=NOW))


@pytest.mark.parametrize(
    "outside",
    [
        {"tool": "note"},
        {"permission": "admin"},
        {"arguments": {"order_id": 9, "amount": "1"}},
        {"arguments": {"order_id": 7, "amount": "100.01"}},
        {"arguments": {"order_id": 7}},
    ],
)
def test_no_token_is_issued_for_a_call_outside_the_grant(outside):
    assert refusal(call_token, **outside).reason == "widening"


@pytest.mark.parametrize("value", [math.nan, object(), "\ud800", b"\xff"])
def test_arguments_that_are_not_json_are_refused(value):
    arguments = {**ARGUMENTS, "memo": value}
    assert "JSON" in str(refusal(call_token, arguments=arguments))
    assert "JSON" in str(refusal(SERVICE.verify, call_token().text, arguments=arguments, now=NOW))


def forged(header=(), **changes):
    claims = {**call_token().claims.model_dump(mode="json"), **changes}
    header = {"alg": "ES256", "kid": KEYS.kid, "typ": "at+jwt", **dict(header)}
    header, claims = ({k: v for k, v in part.items() if v is not None} for part in (header, claims))
    if header["alg"] == "ES256":
        return jws.serialize_compact(header, json.dumps(claims), PRIVATE)
    signed = ".".join(b64(json.dumps(part).encode()) for part in (header, claims))
    mac = hmac.digest(PRIVATE.as_pem(private=False), signed.encode(), "sha256")
    return f"{signed}.{b64(mac) if header['alg'] == 'HS256' else ''}"


def resigned(sign):
    signed = call_token().text.rpartition(".")[0]
    return f"{signed}.{b64(sign(signed.encode()))}"


BAD_TOKENS = {
    "alg none": (lambda: forged({"alg": "none"}), "alg"),
    "HS256 over the public key": (lambda: forged({"alg": "HS256"}), "alg"),
    "another audience": (lambda: forged(aud="payroll"), "payroll"),
    "another issuer": (lambda: forged(iss="someone"), "issuer"),
    "another typ": (lambda: forged({"typ": "JWT"}), "typ"),
    "no typ": (lambda: forged({"typ": None}), "typ"),
    "no exp": (lambda: forged(exp=None), "exp"),
    "endless exp": (lambda: forged(exp=math.inf), "exp"),
    "expired": (lambda: forged(exp=int(NOW)), "expired"),
    "unknown kid": (lambda: forged({"kid": "A" * 12}), "not in this ring"),
    "no kid": (lambda: forged({"kid": None}), "kid"),
    "an unknown limit": (lambda: forged(only_on="Mondays"), "only_on"),
    "another token's signature": (lambda: forged()[:-86] + forged()[-86:], "signature"),
    "a seal for a signature": (lambda: resigned(lambda data: KEYS.sign(data)[9:]), "signature"),
    "no signature": (lambda: resigned(lambda data: b""), "signature"),
    "with its scheme": (lambda: f"Bearer {forged()}", "Bearer"),
    "empty": (lambda: "", "well-formed"),
    "absent": (lambda: None, "text"),
    "not ASCII": (lambda: "\ud800", "ASCII"),
    "huge": (lambda: "a" * 2**21, "at most"),
}


@pytest.mark.parametrize(("make", "cause"), BAD_TOKENS.values(), ids=BAD_TOKENS)
def test_a_bad_token_is_refused(make, cause):
    assert SERVICE.verify(forged(), now=NOW).call == "c1"
    assert cause in str(refusal(SERVICE.verify, make(), now=NOW))


def test_a_service_accepts_exactly_the_call():
    text = call_token().text
    for arguments in (ARGUMENTS, {"order_id": 7, "amount": Decimal("12.5")}):
        assert (
            SERVICE.verify(text, tool="refund", arguments=arguments, permission="refund", now=NOW).call
            == "c1"
        )
    for other in [
        {"tool": "get"},
        {"permission": "read"},
        {"arguments": {**ARGUMENTS, "order_id": 8}},
        {"arguments": {**ARGUMENTS, "order_id": "7"}},
        {"arguments": {**ARGUMENTS, "amount": Decimal("12.51")}},
        {"arguments": {**ARGUMENTS, "force": None}},
        {"arguments": {"order_id": 7}},
        {"arguments": {}},
    ]:
        assert refusal(SERVICE.verify, text, now=NOW, **other).reason == "not_allowed"


def test_nested_values_are_compared_by_type():
    class Line(BaseModel):
        price: Decimal
        at: datetime

    signed = {"n": [1], "code": "7", "line": {"price": "1.50", "at": "2030-01-01T08:00:00+08:00"}}
    text = call_token(root_token(), arguments=signed).text
    typed = {**signed, "line": Line(price=1.5, at=datetime(2030, 1, 1, tzinfo=UTC))}
    SERVICE.verify(text, arguments=typed, now=NOW)
    for change in ({"n": [True]}, {"n": [1, 1]}, {"code": "007"}, {"line": {"price": "1.50"}}):
        refusal(SERVICE.verify, text, arguments={**typed, **change}, now=NOW)


def test_a_long_argument_is_bound_without_bloating_the_token():
    arguments = {**ARGUMENTS, "memo": "x" * 100_000}
    text = call_token(arguments=arguments).text
    assert len(text) < 1000
    SERVICE.verify(text, arguments=arguments, now=NOW)
    assert "memo" in str(
        refusal(SERVICE.verify, text, arguments={**arguments, "memo": "x" * 99_999}, now=NOW)
    )


def test_the_verifier_checks_the_constraints_of_an_agents_token():
    verify, text = Verifier(KEYS.jwks(), audience="counterfoil").verify, clerk_token().text
    assert verify(text, tool="refund", arguments=ARGUMENTS, now=NOW).grant == "g2"
    error = refusal(verify, text, tool="refund", arguments={**ARGUMENTS, "amount": Decimal(101)}, now=NOW)
    assert "amount to be at most 100" in str(error)
    assert "name the tool" in str(refusal(verify, text, arguments=ARGUMENTS, now=NOW))


def test_the_verifier_defaults_to_the_wall_clock():
    assert refusal(SERVICE.verify, call_token(root_token(now=1000), now=1000).text).reason == "expired"


@pytest.fixture
def published():
    """A ring, and the URL at which a server publishes it."""
    keys = Keys.generate()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(keys.jwks()).encode() if self.path == "/jwks" else b"<html>")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield keys, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


def issued_by(keys, now=NOW):
    issuer = Issuer(keys, ttl=1000)
    return call_token(root_token(issuer, now), issuer, now=now).text


def test_rotation_breaks_no_live_token_at_a_service(published):
    keys, url = published
    verifier, old = Verifier(f"{url}/jwks", audience="payments"), issued_by(keys)
    verifier.verify(old, now=NOW)
    keys.rotate()
    assert [verifier.verify(text, now=NOW).sub for text in (issued_by(keys), old)] == ["user:ann"] * 2
    assert refusal(Verifier(url, audience="payments").verify, old, now=NOW).reason == "unavailable"


def test_the_keys_address_must_be_a_url():
    with pytest.raises(ValueError, match="URL"):
        Verifier("jwks.json", audience="payments")


def test_unknown_keys_do_not_flood_the_issuer():
    fetches = []
    verifier = Verifier(lambda: fetches.append(1) or KEYS.jwks(), audience="payments")
    stranger = issued_by(Keys.generate())
    for now, expected in [(NOW, 2), (NOW + 10, 3)]:
        for _ in range(20):
            refusal(verifier.verify, stranger, now=now)
        assert len(fetches) == expected


def test_a_withdrawn_key_stops_working_and_an_outage_fails_closed():
    answers = [KEYS.jwks(), OSError("down"), Keys.generate().jwks()]

    def fetch():
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    verify, text = Verifier(fetch, audience="payments").verify, issued_by(KEYS)
    verify(text, now=NOW)
    verify(text, now=NOW + 299)
    assert [refusal(verify, text, now=NOW + 300).reason for _ in range(3)] == ["unavailable"] * 3
    assert "not in this ring" in str(refusal(verify, text, now=NOW + 310))


def test_importing_the_package_loads_no_sibling_and_no_cryptography():
    script = "import sys, counterfoil.credentials; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not modules & {"jwt", "cryptography", "counterfoil.agents", "counterfoil.store"}


def test_a_refusal_says_which_http_status_to_answer_with():
    reasons = ["invalid", "expired", "not_allowed", "widening", "unavailable"]
    assert [TokenError("no", reason).status for reason in reasons] == [401, 401, 403, 403, 503]
