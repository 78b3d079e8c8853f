"""The page rewords the daemon's messages by their English, so each entry is held to a real one."""

import re

# Sends each request as the page would. Gives what the daemon said, and the entries that fit none.
HEAR = """async (requests) => {
    const main = document.querySelector("script[type=module]").src;
    const load = (name) => import(new URL(`lib/${name}.js`, main));
    const [{ post }, { plainly, REWORDINGS }] = [await load("api"), await load("plain")];
    const used = new Set();
    for (const [pattern] of REWORDINGS) {
        pattern[Symbol.replace] = (text, to) => {
            const changed = RegExp.prototype[Symbol.replace].call(pattern, text, to);
            if (changed !== text) used.add(pattern);
            return changed;
        };
    }
    const said = [];
    for (const [path, body] of requests) {
        const told = ({ summary, warnings }) => [...summary, ...warnings].join("\\n");
        said.push(plainly(await post(path, body).then(told, (error) => error.message)));
    }
    return [said, REWORDINGS.filter(([each]) => !used.has(each)).map(([each]) => each.source)];
}"""
JARGON = re.compile(
    r"`turnout |turnout node| --\w|\$\.|RE2|user_agent|with_nodes|\bnodes?\b|\.yaml"
)
LINK, URL = "socks5://127.0.0.1:9", "http://127.0.0.1:9/x"


def edit(op, **fields):
    return "edit", {"edits": [{"op": op, **fields}]}


def profile(text):
    return "profiles/import", {"text": f"turnout_profile: 1\n{text}\n"}


CASES = [
    (edit("AddRule", rule="a.example", via="tunnel"), "add one in Settings, under Servers"),
    (edit("AddRule", rule="b.example", seconds=-1), "The length of time is not valid"),
    (("edit", {}), "Turnout did not understand that"),
    (edit("AddRule", rule="x" * (2 << 20)), "too large to send from here"),
    (edit("AddRule", rule="list:ads"), "add it in Settings, under Lists"),
    (edit("AddList", name="ads", url="http://"), "address of the list ads"),
    (edit("AddList", name="ads", contents="YWRzLmV4YW1wbGUK"), "add the rule `list:ads` in Rules"),
    (("downloads", {"names": ["nowhere"]}), "no list named"),
    (edit("AddNode", name="a b", link=LINK), "cannot name a server"),
    (edit("AddNode", name="home", link="vless://"), "Server home:"),
    (edit("AddSubscription", name="acme", url=URL, user_agent="é"), "the User-Agent must"),
    (edit("AddSubscription", name="acme", url=URL, exclude="("), "names to leave out is"),
    (edit("AddSubscription", name="acme", url=URL, match="("), "names to keep is"),
    (("profiles/import", {"text": "a: b"}), "choose a file that Export made"),
    (("profiles/import", {"text": "x" * ((1 << 20) + 1)}), "A profile's file may have"),
    (profile("rules: []"), "has no name: fill in “Import as”"),
    (profile("name: a/b"), "; fill in “Import as”"),
    (profile("name: default"), "default profile: fill in “Import as”"),
    (
        profile(f"name: trip\nrules: [c.example -> far]\nnodes: {{far: '{LINK}'}}"),
        "Line 3 of the profile: the rules need the server 'far', which is not here: add it first",
    ),
    (profile(f"name: trip\nnodes: {{far: '{LINK}'}}"), "servers (far) were left out"),
    (edit("UseProfile", name="trip"), "trip"),
    (edit("DeleteProfile", name="trip"), "switch to another one first"),
    (edit("DeleteProfile", name="default"), "default profile cannot be deleted"),
]


def test_each_rewording_fits_a_message_of_the_daemon(turnout, browser):
    turnout.serve("socks", mode="inclusive", nodes=[])
    page = browser.open()
    said, unused = page.evaluate(HEAR, [list(request) for request, _ in CASES])
    wrong = [
        (text, wanted)
        for text, (_, wanted) in zip(said, CASES, strict=True)
        if wanted not in text or JARGON.search(text)
    ]
    assert not wrong, wrong
    assert not unused
