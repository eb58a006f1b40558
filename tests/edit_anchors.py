"""Positions in a script at which tests insert code. The syntax tree locates them, so rewording a line moves none."""

import ast
import textwrap
from typing import NamedTuple


class Anchor(NamedTuple):
    position: str  # before, after or replace; or start or end, of the definition's body
    definition: str  # such as Agent.update
    call: str = ""  # selects the definition's first simple statement that calls a name with this suffix

    def find_node(self, source):
        node = ast.parse(source)
        for name in self.definition.split("."):
            (node,) = [child for child in node.body if getattr(child, "name", None) == name]
        if self.call:
            statements = [child for child in ast.walk(node) if isinstance(child, ast.Assign | ast.AugAssign | ast.Expr)]
            matches = [statement for statement in statements if has_call(statement, self.call)]
            return min(matches, key=lambda statement: statement.lineno)
        if self.position == "start":
            return node.body[0]
        return node.body[-1] if self.position == "end" else node

    def apply_edit(self, source, code):
        node = self.find_node(source)
        start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
        end = node.end_lineno
        if self.position in ("before", "start") or isinstance(node, ast.Return):
            end = start
        elif self.position in ("after", "end"):
            start = end
        lines = source.splitlines(keepends=True)
        lines[start:end] = [textwrap.indent(textwrap.dedent(code), " " * node.col_offset) + "\n"]
        return "".join(lines)


def has_call(statement, suffix):
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
    return any(ast.unparse(call.func).endswith(suffix) for call in calls)


FLAGS = Anchor("start", "Args")
MODULE_LEVEL = Anchor("before", "make_env")
MAKE_ENV_END = Anchor("end", "make_env")
ACTOR_INIT = Anchor("end", "Actor.__init__")
CRITIC_INIT = Anchor("end", "QNetwork.__init__")
BUFFER_INIT = Anchor("end", "ReplayBuffer.__init__")
BUFFER_ADD = Anchor("start", "ReplayBuffer.add")
BUFFER_SAMPLE = Anchor("replace", "ReplayBuffer.sample", "randint")  # the code must assign indices
AGENT_INIT = Anchor("end", "Agent.__init__")
ACT_START = Anchor("start", "Agent.act")
UPDATE_START = Anchor("start", "Agent.update")
BEFORE_CRITIC_STEP = Anchor("before", "Agent.update", "critic_optimizer.step")
AFTER_CRITIC_STEP = Anchor("after", "Agent.update", "critic_optimizer.step")
AFTER_ACTOR_STEP = Anchor("after", "Agent.update", "actor_optimizer.step")
UPDATE_END = Anchor("end", "Agent.update")
BEFORE_LOOP = Anchor("after", "train", "ReplayBuffer")
UPDATE_CALL = Anchor("replace", "train", "update")
AFTER_ENV_STEP = Anchor("after", "train", "env.step")
REPLAY_ADD_CALL = Anchor("replace", "train", "replay.add")
