"""A model's conditions: CEL expressions over typed parameters."""

import copy
import ipaddress
import json
import math
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

from counterfoil.relations.errors import ConditionError, InvalidTuple, MissingParameter, choices, quoted

_NUMBER = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]{1,4})?")
_SPAN = re.compile(r"([0-9]++\.?[0-9]*+|\.[0-9]++)(ns|us|µs|μs|ms|s|m|h)")
_DURATION = re.compile(rf"[+-]?(?:0|(?:{_SPAN.pattern})+)")
_NANOSECONDS = {"ns": 1, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_NANOSECONDS |= dict.fromkeys(["us", "µs", "μs"], 1000)
_EXAMPLES = {"timestamp": " such as 2030-01-31T09:00:00Z", "duration": " such as 1h30m"}


class Condition:
    """One compiled condition. Raises ValueError if the expression is not a test of its parameters."""

    def __init__(self, name: str, parameters: Mapping[str, tuple[str, ...]], expression: str) -> None:
        self.name = name
        self.parameters = parameters
        self._program = _compile(parameters, expression)
        self._converters = _CONVERTERS

    def with_integers(self) -> "Condition":
        """This condition, but a whole number in an `any` parameter stays an integer."""
        condition = copy.copy(self)
        condition._converters = _CONVERTERS | {"any": partial(_anything, whole_number=int)}
        return condition

    def validate(self, own: str) -> None:
        """Refuse a tuple's own parameters now, rather than at every check that meets them."""
        for name, value in json.loads(own).items():
            if name not in self.parameters:
                known = choices(self.parameters)
                raise InvalidTuple(f"condition {self.name} has no parameter {quoted(name)}; it has: {known}")
            try:
                self._convert(name, value)
            except ConditionError as error:
                raise InvalidTuple(str(error)) from None

    def holds(self, own: str, params: Mapping[str, Any], now: datetime | None) -> bool:
        given = {name: params[name] for name in self.parameters if name in params}
        if now is not None:
            given["current_time"] = now.astimezone(UTC).isoformat()
            if self.parameters.get("now") == ("timestamp",):
                given["now"] = now
        given |= json.loads(own)
        values = {name: self._convert(name, given[name]) for name in self.parameters if name in given}
        if missing := self.parameters.keys() - values:
            raise MissingParameter(f"condition {self.name} needs a value for: {choices(missing)}")
        try:
            result = self._program.eval(data=values).value()
        except RuntimeError as error:
            result = str(error)
        # A failed evaluation comes back as a value, and a truthy one.
        if not isinstance(result, bool):
            raise ConditionError(f"condition {self.name} gave neither true nor false, but {quoted(result)}")
        return result

    def _convert(self, name: str, value: object) -> object:
        *container, scalar = self.parameters[name]
        convert = self._converters[scalar]
        try:
            if container == ["list"]:
                return [convert(item) for item in _only(value, list, tuple)]
            if container == ["map"]:
                return {_string(key): convert(item) for key, item in _only(value, Mapping).items()}
            return convert(value)
        except (ValueError, ArithmeticError, RecursionError):
            wanted = f"{container[0]}<{scalar}>" if container else scalar + _EXAMPLES.get(scalar, "")
            cause = f"condition {self.name} needs {name} to be of type {wanted}, not {quoted(value)}"
            raise ConditionError(cause) from None


def _compile(parameters: Mapping[str, tuple[str, ...]], expression: str) -> Any:
    try:
        from cel_expr_python import cel  # type: ignore[import-untyped]
    except ImportError:
        raise ValueError(
            'conditions need an extra: run pip install ".[conditions]" in a checkout of Counterfoil'
        ) from None

    def declared(type: tuple[str, ...], address: Any) -> Any:
        special = {"any": cel.Type.DYN, "ipaddress": address}
        scalar = special[type[-1]] if type[-1] in special else getattr(cel.Type, type[-1].upper())
        if type[0] == "map":
            return cel.Type.Map(cel.Type.STRING, scalar)
        return cel.Type.List(scalar) if type[0] == "list" else scalar

    text, packed = cel.Type.STRING, cel.Type.BYTES
    parse = cel.Overload("ipaddress_string", packed, [text], impl=_address)
    within = cel.Overload("ipaddress_in_cidr", cel.Type.BOOL, [packed, text], is_member=True, impl=_in_cidr)
    functions = [cel.FunctionDecl("ipaddress", [parse]), cel.FunctionDecl("in_cidr", [within])]
    try:
        # The binding has no opaque types. So an address is type-checked as wrapped bytes, which compare
        # only with null and each other, and then run untyped, since plain bytes can't be passed as those.
        for address in (cel.Type("google.protobuf.BytesValue"), cel.Type.DYN):
            variables = {name: declared(type, address) for name, type in parameters.items()}
            program = cel.NewEnv(variables=variables, functions=functions).compile(expression)
    except RuntimeError as error:
        cause = re.sub(r"^.*?<input>:\S* | \(in container ''\)", "", str(error).partition("\n")[0])
        raise ValueError(f"CEL refuses its expression: {quoted(cause)}") from None
    if program.return_type() not in (cel.Type.BOOL, cel.Type.DYN):
        raise ValueError(f"the expression must give a bool, not {program.return_type().name().lower()}")
    return program


def _only(value: object, *types: type) -> Any:
    if not isinstance(value, types):
        raise ValueError(value)
    return value


def _string(value: object) -> str:
    text: str = _only(value, str)
    # The binding cuts a string at its first NUL, so "admin\0x" would equal "admin".
    if b"\0" in text.encode():
        raise ValueError(text)
    return text


def _number(value: object) -> Decimal:
    if isinstance(value, bool) or (isinstance(value, str) and not _NUMBER.fullmatch(value)):
        raise ValueError(value)
    return Decimal(_only(value, int, float, str, Decimal))


def _integer(value: object, low: int, high: int) -> int:
    number = _number(value)
    if not low <= number < high or number != int(number):
        raise ValueError(value)
    return int(number)


def _double(value: object) -> float:
    if not math.isfinite(number := float(_number(value))):
        raise ValueError(value)
    return number


def _timestamp(value: object) -> datetime:
    time = value if isinstance(value, datetime) else datetime.fromisoformat(_only(value, str))
    if time.utcoffset() is None:
        raise ValueError(value)
    return time.astimezone(UTC)


def _duration(value: object) -> timedelta:
    if isinstance(value, timedelta):
        return value
    if not _DURATION.fullmatch(text := _only(value, str)):
        raise ValueError(value)
    nanoseconds = sum(Decimal(count) * _NANOSECONDS[unit] for count, unit in _SPAN.findall(text))
    if nanoseconds >= 2**63:
        raise ValueError(value)
    return timedelta(microseconds=int(nanoseconds) // 1000) * (-1 if text[0] == "-" else 1)


def _address(value: object) -> bytes:
    """One spelling for each address. It is text in bytes, as the binding cuts bytes at a NUL too."""
    address = ipaddress.ip_address(_only(value, str))
    # ::ffff:10.0.0.1 is 10.0.0.1, and must not slip past a rule that names the latter. Nor must a %zone.
    return str(getattr(address, "ipv4_mapped", None) or address).partition("%")[0].encode()


def _in_cidr(address: bytes, network: str) -> bool:
    return ipaddress.ip_address(address.decode()) in ipaddress.ip_network(network, strict=False)


def _double_if_exact(number: int) -> int | float:
    """OpenFGA passes every number as a double. From 2**53 on that would make two long ids equal."""
    return float(number) if abs(number) < 2**53 else number


def _anything(value: object, whole_number: Callable[[int], int | float] = _double_if_exact) -> object:
    if isinstance(value, Mapping):
        return {_string(key): _anything(item, whole_number) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_anything(item, whole_number) for item in value]
    if isinstance(value, float):
        return _double(value)
    if value is None or isinstance(value, bool):
        return value
    return whole_number(value) if isinstance(value, int) else _string(value)


_CONVERTERS: dict[str, Callable[[object], object]] = {
    "any": _anything,
    "bool": lambda value: _only(value, bool),
    "string": _string,
    "int": lambda value: _integer(value, -(2**63), 2**63),
    "uint": lambda value: _integer(value, 0, 2**64),
    "double": _double,
    "timestamp": _timestamp,
    "duration": _duration,
    "ipaddress": _address,
}
