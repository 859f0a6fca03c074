"""Random Jinja. Most of it is well typed, so that most of it renders."""

import random
import re

# A word in capitals stands for one of its own forms.
_FORMS = {
    "STR": """
        'a' ; '' ; ' ' ; "it's" ; 'a,b,,c' ; '12' ; ' -7 ' ; '\\n a b\\u2003\\x1c' ;
        'é😀\\t"\\\\' ; 'Ab cD-e(f' ; 'ΟΔΟΣ. Σ' ;
        'x\\r\\ny\\n\\nz' ; 'a' "b" ; '\\101\\q\\U0001f600\\x7f\\b' ; word ;
        messages[0].content ; messages[-1]['role'] ; bos_token
        | STR + STR ; ANY ~ ANY ; STR * INT ; STR[INT] ; STR[BOUND:BOUND] ;
        STR[BOUND:BOUND:BOUND] ; STR.strip() ; STR.lstrip(STR) ; STR.rstrip() ; STR.rstrip(STR) ;
        STR.upper() ; STR.lower() ; STR.title() ;
        STR.capitalize() ; STR.replace(STR, STR) ; STR.replace(STR, STR, INT) ;
        STR.join(STRS) ; ANY|string ; ANY|trim ; STR|trim(STR) ; ANY|title ; ANY|upper ; STR|lower ;
        STR|capitalize ; ANY|replace(ANY, ANY) ; STR|reverse ; STR|first ; STR|last ; LIST|join ;
        LIST|join(ANY) ; messages|join(STR, attribute='role') ; ANY|tojson ; ANY|safe ; STR|indent ;
        STR|indent(INT, first=BOOL, blank=BOOL) ; ANY|tojson(indent=INT, sort_keys=BOOL) ;
        ANY|tojson(ensure_ascii=BOOL, separators=(STR, ':')) ; DICT|tojson(indent=STR)""",
    "INT": """
        0 ; 1 ; 2 ; 3 ; -1 ; -2 ; 7 ; three ; true
        | INT + INT ; INT - INT ; INT * INT ; INT // INT ; INT % INT ; -INT ; +INT ; STR|length ;
        LIST|count ; DICT|length ; ANY|int ; ANY|int(5) ; STR.find(STR) ; INTS|first ; INTS|last""",
    "NUMBER": """
        0.0 ; 0.1 ; 2.5 ; 1e16 ; 1.5E-5 ; 0.0001 ; 123456789012345.6 ; half ; 2
        | INT ; INT / INT ; NUMBER + NUMBER ; NUMBER - INT ; NUMBER * NUMBER ; NUMBER / NUMBER ;
        -NUMBER""",
    "BOUND": "EMPTY ; none ; 1 ; -1 ; 2 ; -2 ; 0 ; 9223372036854775807 ; -99 | INT ; EMPTY",
    "EMPTY": " | ",
    "KEY": "'a' ; 'B' ; 'role' ; 1 ; 0.5 ; none | word ; three ; yes ; 'é\\n'",
    "BOOL": """
        true ; False ; yes ; add_generation_prompt
        | ANY == ANY ; ANY != ANY ; NUMBER < NUMBER <= INT ; STR >= STR ; INTS > INTS ; not ANY ;
        STR in STR ; ANY not in LIST ; STR in DICT ; ANY in ANY ; ANY is TEST ; ANY is not TEST ;
        INT is odd ; INT is even ; INT is divisibleby(INT) ; ANY is sameas true ; ANY is eq(ANY) ;
        INT is lt 2 ; ANY is in(LIST) ; STR.startswith(STR) ; STR.endswith((STR, STR))""",
    "TEST": """
        defined ; undefined ; none ; boolean ; true ; false ; integer ; float ; number ; string ;
        mapping ; sequence ; iterable |""",
    "STRS": """
        ['b', 'A', 'a', 'B'] ; ('x',) ; []
        | STR.split() ; STR.split(STR) ; STR.split(',', INT) ; STR.split(none, maxsplit=INT) ;
        STR.splitlines() ; STR|list ; [STR, STR,] ; STRS|sort ; STRS|unique|list ;
        STRS|sort(reverse=BOOL, case_sensitive=BOOL) ; LIST|map('trim')|list ; DICT.keys()|list ;
        messages|map(attribute='name', default=STR)|list""",
    "INTS": """
        [3, 1, 2, 1] ; (1, 2) ; ()
        | [INT, INT] ; range(INT)|list ; range(INT, INT, INT)|list ; INTS|sort ;
        INTS|select('odd')|list ; INTS|reject('>', INT)|list ; STRS|map('length')|list""",
    "LIST": """
        messages ; [none, '', 0, missing] ; [[1, 'a'], (0, 'b')]
        | STRS ; INTS ; [ANY, ANY] ; (ANY, ANY) ; LIST + LIST ; LIST * INT ; LIST[BOUND:] ;
        LIST[BOUND:BOUND:BOUND] ; LIST|reverse|list ; LIST|select|list ; ANY|list ;
        DICT|items|list ; DICT.items()|list ; DICT.values()|list ; DICT|dictsort ;
        DICT|dictsort(by='value') ;
        messages|selectattr('name')|list ; messages|rejectattr('role', 'in', STRS)|list ;
        messages|sort(attribute='role') ; LIST|map(attribute='0')|list""",
    "DICT": """
        {} ; messages[0] ; {'b': 1, 'A': 2, 'items': 3} ; {1: 'x', true: 'y', none: 2.0}
        | {KEY: ANY, KEY: ANY} ; {KEY: ANY} ; dict(a=ANY, b=ANY) ; dict(DICT, b=ANY)""",
    "ANY": """
        none ; missing ; tools ; STR ; INT ; LIST ; DICT
        | STR ; STR ; INT ; NUMBER ; BOOL ; LIST ; DICT ; ANY and ANY ; ANY or ANY ; ANY if BOOL ;
        ANY if ANY else ANY ; LIST[INT] ; DICT[STR] ; DICT.role ; ANY.content ; LIST.0 ; ANY[ANY] ;
        DICT.get(STR) ; DICT.get(ANY, ANY) ; ANY|default(ANY) ; ANY|d(ANY, true) ;
        ANY['pop'] is defined ; ANY['strip'] is defined ; range(3) is TEST ; DICT|items is TEST ;
        DICT.keys() is TEST ; ANY.items is TEST ; namespace(a=ANY).a""",
}
VARIABLES = {"word": " Grüße\u00a0", "three": 3, "half": 0.5, "yes": True}

_LEAVES, _BRANCHES = (
    {kind: [f.strip() for f in text.split("|", 1)[i].split(";")] for kind, text in _FORMS.items()}
    for i in (0, 1)
)
_KIND = re.compile(r"\b(" + "|".join(_FORMS) + r")\b")


def expression(rng: random.Random, kind: str = "ANY", depth: int = 3) -> str:
    def part(match: re.Match[str]) -> str:
        if match[1] in ("TEST", "EMPTY", "BOUND", "KEY"):
            return expression(rng, match[1], depth - 1)
        text = expression(rng, "ANY" if rng.random() < 0.04 else match[1], depth - 1)
        # Leaving the parentheses out tests precedence.
        return text if rng.random() < 0.12 else f"({text})"

    leaf = depth <= 0 or kind == "TEST" or (depth < 3 and rng.random() < 0.25)
    return _KIND.sub(part, rng.choice((_LEAVES if leaf else _BRANCHES)[kind]))


def program(rng: random.Random) -> str:
    """Tags that reuse a few names in many scopes, with every kind of white space around them."""

    def space() -> str:
        return "".join(rng.choices(["", "", " ", "\n", "\t ", "\r\n", "\u2003", "x", "{ "], k=2))

    def tag(text: str, ends: str = "%%") -> str:
        left = rng.choice(["", "", "-", "+"])
        right = rng.choice(["", "", "-", "" if ends == "{}" else "+"])
        return f"{space()}{{{ends[0]}{left} {text} {right}{ends[1]}}}{space()}"

    def name() -> str:
        return rng.choice(["a", "b", "word", "three"])

    def value(in_loop: bool) -> str:
        fields = ["index", "index0", "first", "last", "length", "revindex", "revindex0"]
        if in_loop and rng.random() < 0.4:
            return "loop." + rng.choice([*fields, "previtem", "nextitem"])
        return rng.choice([name(), name(), "ns.n", f"{name()} ~ '!'", "0", "ns.n < 2"])

    def block(depth: int, in_loop: bool = False, may_break: bool = False) -> str:
        return "".join(statement(depth, in_loop, may_break) for _ in range(rng.randint(1, 3)))

    def statement(depth: int, in_loop: bool, may_break: bool) -> str:
        def inner(may_break: bool = may_break) -> str:
            return block(depth - 1, in_loop, may_break)

        def maybe(text: str) -> str:
            return text if rng.random() < 0.4 else ""

        match rng.randrange(12 if depth > 0 else 7):
            case 0 | 1:
                return tag(value(in_loop), "{}")
            case 2:
                return tag(f"set {name()} = {value(in_loop)}")
            case 3:
                return tag("set ns.n = ns.n + 1")
            case 4:
                return tag(f"set a, b = {value(in_loop)}, {name()}") + tag("a {{ note", "##")
            case 5:
                call = rng.choice(["", name(), f"b={name()}", f"1, {name()}"])
                return tag(f"f({call}) if f is defined and ns.n < 9", "{}")
            case 6:
                jump = tag(rng.choice(["break", "continue"])) if may_break else ""
                return tag(f"if {value(in_loop)}") + jump + tag("endif")
            case 7:
                text = tag(f"if {value(in_loop)}") + inner()
                text += maybe(tag(f"elif {value(in_loop)}") + inner())
                return text + maybe(tag("else") + inner()) + tag("endif")
            case 8:
                return tag(f"set {name()}") + inner() + tag("endset")
            case 9:
                return tag("generation") + inner(may_break=False) + tag("endgeneration")
        head = rng.choice([f"{name()} in range(3)", "a in []", "a, b in ['pq', [0, 1]]"])
        text = tag(f"for {head}" + maybe(f" if {value(False)}")) + block(depth - 1, True, True)
        return text + maybe(tag("else") + inner()) + tag("endfor")

    macro = tag("macro f(a, b=a)") + tag("set ns.n = ns.n + 1") + block(1) + tag("endmacro")
    return tag("set ns = namespace(n=0)") + block(1) + macro + block(2)
