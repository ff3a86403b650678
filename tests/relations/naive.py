"""Random models, and an evaluator that is too slow to use and too plain to be wrong.

It shares nothing with the engine. It gives every relation on every object a value, true, false or None
for unknown, and recomputes them all until none changes.
"""

USERS = ["user:a", "user:b", "user:c", "user:d"]
TYPES = {"doc": ["doc:1", "doc:2", "doc:3"], "team": ["team:1", "team:2"]}
NAMES = ["r", "s", "t"]
NODES = [(name, object) for objects in TYPES.values() for object in objects for name in NAMES]
KINDS = ["user:*", "team#r", "team#s", "doc#r", "doc#t", "user with low", "team#r with low"]


def random_rule(rng, name, first=True, depth=0):
    if depth < 2 and rng.random() < (0.8, 0.25)[depth]:
        operator = rng.choice(["or", "or", "or", "and", "but not", "but not"])
        return operator, random_rule(rng, name, first, depth + 1), random_rule(rng, name, False, depth + 1)
    if first and rng.random() < 0.85:
        return "direct", ["user", *rng.sample(KINDS, rng.randrange(4))]
    return rng.choice(
        [("computed", rng.choice([n for n in NAMES if n != name])), ("from", rng.choice(NAMES))]
    )


def random_model(rng):
    model = {(type, name): random_rule(rng, name) for type in TYPES for name in NAMES}
    return model | {
        (type, "parent"): ("direct", ["doc", rng.choice(["team", "team with low"])]) for type in TYPES
    }


def spell(rule):
    match rule:
        case "direct", kinds:
            return f"[{', '.join(kinds)}]"
        case "computed", name:
            return name
        case "from", name:
            return f"{name} from parent"
        case operator, left, right:
            return f"({spell(left)} {operator} {spell(right)})"


def text_of(model):
    text = "model\n schema 1.1\ntype user\n"
    for type in TYPES:
        text += f"type {type}\n relations\n"
        text += "".join(
            f"  define {name}: {spell(rule)}\n" for (on, name), rule in model.items() if on == type
        )
    return text + "condition low(x: int) { x < 5 }\n" * ("with low" in text)


def kinds_of(model, relation, object):
    rule = model[object.split(":")[0], relation]
    while len(rule) == 3:
        rule = rule[1]
    return rule[1] if rule[0] == "direct" else []


def random_tuples(rng, model, count):
    """(subject, relation, object) → None, or the parameters of its condition."""
    tuples = {}
    for _ in range(count):
        object = rng.choice(TYPES["doc"] + TYPES["team"])
        relation = rng.choice([*NAMES, *NAMES, "parent"])
        if kinds := kinds_of(model, relation, object):
            kind, _, condition = rng.choice(kinds).partition(" with ")
            type, mark, name = kind.partition("#")
            subject = kind if "*" in kind else rng.choice(TYPES.get(type, USERS)) + mark + name
            tuples[subject, relation, object] = rng.choice([{}, {"x": 1}, {"x": 9}]) if condition else None
    return tuples


def either(values):
    values = list(values)
    return True if True in values else None if None in values else False


def negate(value):
    return None if value is None else not value


def both(left, right):
    return negate(either([negate(left), negate(right)]))


def plain(model, tuples, subject, params):
    """Every node's value for this subject, loans aside."""
    edges = {}
    for (name, relation, object), own in tuples.items():
        kind = name if "*" in name else name.split(":")[0] + "".join(name.partition("#")[1:])
        if kind + ("" if own is None else " with low") in kinds_of(model, relation, object):
            x = 0 if own is None else (params | own).get("x")
            edges.setdefault((relation, object), []).append((name, None if x is None else x < 5))
    values = dict.fromkeys(NODES)

    def member(name):
        if name == subject or (name == "user:*" and subject.startswith("user:")):
            return True
        object, _, relation = name.partition("#")
        return values[relation, object] if relation else False

    def value(rule, relation, object):
        match rule:
            case "direct", _:
                return either(both(held, member(name)) for name, held in edges.get((relation, object), ()))
            case "computed", name:
                return values[name, object]
            case "from", name:
                return either(both(held, values[name, up]) for up, held in edges.get(("parent", object), ()))
            case operator, left, right:
                left, right = value(left, relation, object), value(right, relation, object)
                if operator == "or":
                    return either([left, right])
                return both(left, right if operator == "and" else negate(right))

    while True:
        after = {(r, o): subject == f"{o}#{r}" or value(model[o.split(":")[0], r], r, o) for r, o in NODES}
        if after == values:
            return values
        values = after


class Naive:
    def __init__(self, model, tuples, loans, params, now):
        self.model, self.tuples, self.params = model, dict(tuples), params
        self.loans = [
            loan
            for loan in loans
            if now < loan.expires and "user" in kinds_of(model, loan.relation, loan.object)
        ]
        self.known = {}

    def passes(self, subject, node, lent=None):
        if (subject, lent) not in self.known:
            tuples = self.tuples | ({(subject, *lent): None} if lent else {})
            self.known[subject, lent] = plain(self.model, tuples, subject, self.params)
        return self.known[subject, lent][node] is True

    def backed(self, borrower, lent, node, hops):
        def vouches(lender, borrowed):
            return self.passes(lender, lent, borrowed) and self.passes(lender, node, borrowed)

        return any(
            vouches(loan.lender, None)
            or (vouches(loan.lender, lent) and self.backed(loan.lender, lent, node, hops + 1))
            for loan in self.loans
            if (loan.borrower, loan.relation, loan.object) == (borrower, *lent) and loan.depth >= hops
        )

    def allows(self, subject, node):
        return self.passes(subject, node) or any(
            self.backed(subject, lent, node, 0) and self.passes(subject, node, lent) for lent in NODES
        )
