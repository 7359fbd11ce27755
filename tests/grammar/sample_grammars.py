"""Grammars and structural-tag builders that several tests and the fuzzer share."""

ARITHMETIC_GBNF = """\
# Sums, with optional spaces.
root ::= term (ws [-+] ws term)*
term ::= [0-9]+ | name | "(" ws root ws ")"
name ::= [a-z] [a-z0-9_]*   # never starts with a digit
ws   ::= [ \\t\\n]*
"""
SQL_LARK = """\
// A little SQL.
?start: query ";"
query: "select"i column ("," column)* "from"i source ["where"i test]
source: NAME | "(" query ")"
column: NAME -> plain
      | "*"
test.2: NAME ("=" | "<" | "<=") (NUMBER | STRING)

%import common.CNAME -> NAME
%import common.ESCAPED_STRING -> STRING
%import common (NUMBER, WS, SQL_COMMENT)
%ignore WS
%ignore SQL_COMMENT
"""
ASSIGNMENTS_LARK = 'start: (pair NL)+\npair: /[a-z]/ "=" (/[0-9]/ | pair)\nNL: "\\n"\n%ignore /#.*/'
COUNT_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def make_const_string(value):
    return {"type": "const_string", "value": value}


def make_tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def make_tag_list(format_type, **options):
    json_tag = make_tag("<f=one>", {"type": "json_schema", "json_schema": COUNT_SCHEMA}, "</f>")
    regex_tag = make_tag("<f=two>", {"type": "regex", "pattern": "[a-z]+"}, "</f>")
    return {"type": format_type, "tags": [json_tag, regex_tag], **options}


def make_triggered_tags(**options):
    return make_tag_list("triggered_tags", **{"triggers": ["<f="]} | options)
