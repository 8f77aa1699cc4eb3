// Parses the Markdown inside a paragraph: emphasis, code, links.
//
// The result is a list of nodes, each a string or {tag, children, attributes}. A tag never comes from the text, and
// HTML in the text is text like any other.

// Marks that wait for their other half. The cap bounds both the search for one and the depth of the tree.
const MOST_OPENERS = 24;
const LONGEST_EMPHASIS_RUN = 6;

const LINK_PROTOCOLS = ["http:", "https:", "mailto:"];

const MARK = new RegExp(
  [
    /\\[!-/:-@[-`{-~\n]/, // an escaped punctuation mark or line break
    /`+|\*+|_+|~+/,
    /!?\[|\]/,
    /<(?:https?:\/\/|mailto:)[^\s<>]+>/,
    /\bhttps?:\/\/[^\s<>[\]`"\u3000-\u303f\uff00-\uff65]+/, // ends at CJK punctuation, which has no space after it
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

// (address) or (address "title"), where the address may be in <> or hold pairs of parentheses.
const LINK_TARGET = /\( ?(?:<([^<>\n]*)>|((?:[^\s()]|\([^\s()]*\)){0,4000}))(?: "[^"\n]*"| '[^'\n]*')? ?\)/y;

const SPACE = /\s/;
const PUNCTUATION = /[\p{P}\p{S}]/u;
const UNSPACED_SCRIPT = /[\p{Script=Han}\p{Script=Hiragana}\p{Script=Katakana}\p{Script=Hangul}]/u;

export function parseInlines(text) {
  return new InlineParser(text).parse();
}

class InlineParser {
  constructor(text) {
    this.text = text;
    this.position = 0;
    this.nodes = [];
    // Each opener stands in `nodes` as plain text, at its `index`, until it is closed.
    this.openers = [];
    // Knowing that a run of backticks is the last of its length saves searching for its partner.
    this.lastBacktickRun = new Map();
    for (const run of text.matchAll(/`+/g)) this.lastBacktickRun.set(run[0].length, run.index);
  }

  parse() {
    for (;;) {
      MARK.lastIndex = this.position;
      const match = MARK.exec(this.text);
      this.nodes.push(this.text.slice(this.position, match?.index));
      if (match === null) return joinStrings(this.nodes);
      this.position = MARK.lastIndex;
      this.readMark(match[0]);
    }
  }

  readMark(mark) {
    if (mark[0] === "\\") this.nodes.push(mark[1]);
    else if (mark[0] === "`") this.readCode(mark);
    else if ("*_~".includes(mark[0])) this.readEmphasis(mark);
    else if (mark === "[" || mark === "![") this.open({ kind: "[" }, mark);
    else if (mark === "]") this.closeLink();
    else if (mark[0] === "<") this.addAddress(mark.slice(1, -1));
    else this.readBareAddress(mark);
  }

  open(opener, mark) {
    if (this.openers.length === MOST_OPENERS) this.openers.shift();
    this.openers.push({ ...opener, index: this.nodes.length });
    this.nodes.push(mark);
  }

  /** Removes and returns the nodes that follow an opener. Openers among them stay plain text for good. */
  takeNodesAfter(opener) {
    this.openers.length = this.openers.indexOf(opener) + 1;
    return joinStrings(this.nodes.splice(opener.index + 1));
  }

  readCode(mark) {
    const hasPartner = this.lastBacktickRun.get(mark.length) >= this.position;
    if (!hasPartner) {
      this.nodes.push(mark);
      return;
    }
    const runs = /`+/g;
    runs.lastIndex = this.position;
    let partner = runs.exec(this.text);
    while (partner[0] !== mark) partner = runs.exec(this.text);

    const code = this.text.slice(this.position, partner.index);
    const isPadded = code.startsWith(" ") && code.endsWith(" ") && code.trim() !== "";
    this.nodes.push({ tag: "code", children: [isPadded ? code.slice(1, -1) : code] });
    this.position = runs.lastIndex;
  }

  readEmphasis(mark) {
    const isUsable = mark[0] === "~" ? mark.length === 2 : mark.length <= LONGEST_EMPHASIS_RUN;
    if (!isUsable) {
      this.nodes.push(mark);
      return;
    }
    const before = this.text[this.position - mark.length - 1] ?? " ";
    const after = this.text[this.position] ?? " ";
    const run = describeRun(mark, before, after);
    const unused = run.canClose ? this.closeEmphasis(run) : mark.length;
    if (unused > 0 && run.canOpen) this.open(run, mark.slice(0, unused));
    else this.nodes.push(mark.slice(0, unused));
  }

  /** Closes as much as the run can, and returns how many of its characters are left. */
  closeEmphasis(run) {
    let unused = run.length;
    while (unused > 0) {
      const opener = this.openers.findLast((candidate) => canPair(candidate, run));
      if (opener === undefined) break;
      const openingMark = this.nodes[opener.index];
      const width = Math.min(2, unused, openingMark.length);
      const children = this.takeNodesAfter(opener);
      this.nodes[opener.index] = openingMark.slice(width);
      if (width === openingMark.length) this.openers.pop();
      this.nodes.push({ tag: emphasisTag(run.kind, width), children });
      unused -= width;
    }
    return unused;
  }

  closeLink() {
    const opener = this.openers.findLast((candidate) => candidate.kind === "[");
    LINK_TARGET.lastIndex = this.position;
    const target = opener === undefined ? null : LINK_TARGET.exec(this.text);
    if (target === null) {
      this.openers = this.openers.filter((candidate) => candidate !== opener);
      this.nodes.push("]");
      return;
    }
    this.position = LINK_TARGET.lastIndex;
    const address = target[1] ?? target[2];
    const written = withoutLinks(this.takeNodesAfter(opener));
    const label = written.length > 0 ? written : [address];
    this.openers.pop();
    const isImage = this.nodes.pop() === "![";
    this.nodes.push(link(address, isImage ? joinStrings(["Image: ", ...label]) : label));
  }

  readBareAddress(mark) {
    const address = withoutTrailingPunctuation(mark);
    this.position -= mark.length - address.length;
    this.addAddress(address);
  }

  addAddress(address) {
    this.nodes.push(link(address, [address]));
  }
}

/** Whether a run of * _ or ~ can open or close emphasis, which depends on the characters on either side. */
function describeRun(mark, before, after) {
  let canOpen = leansOn(after, before);
  let canClose = leansOn(before, after);
  if (mark[0] === "_" && canOpen && canClose) {
    // The underscores of snake_case are not emphasis.
    canOpen = PUNCTUATION.test(before);
    canClose = PUNCTUATION.test(after);
  }
  return { kind: mark[0], length: mark.length, canOpen, canClose };
}

function leansOn(inside, outside) {
  if (SPACE.test(inside)) return false;
  if (!PUNCTUATION.test(inside)) return true;
  return SPACE.test(outside) || PUNCTUATION.test(outside) || UNSPACED_SCRIPT.test(outside);
}

function canPair(opener, closer) {
  if (opener.kind !== closer.kind) return false;
  // CommonMark's rule of three, which keeps the ** of *a**b**c* from closing the first *.
  const isAmbiguous = opener.canClose || closer.canOpen;
  return !isAmbiguous || (opener.length + closer.length) % 3 !== 0 || closer.length % 3 === 0;
}

function emphasisTag(kind, width) {
  if (kind === "~") return "del";
  return width === 2 ? "strong" : "em";
}

/** A link if the address is of a harmless kind, and otherwise only its label. */
function link(address, children) {
  const href = harmlessAddress(address);
  if (href === null) return { tag: "span", children };
  return { tag: "a", children, attributes: { href, title: href, target: "_blank", rel: "noopener noreferrer" } };
}

function harmlessAddress(address) {
  try {
    const url = new URL(address);
    return LINK_PROTOCOLS.includes(url.protocol) ? url.href : null;
  } catch {
    return null;
  }
}

function withoutLinks(nodes) {
  return nodes.map((node) => {
    if (typeof node === "string") return node;
    return { tag: node.tag === "a" ? "span" : node.tag, children: withoutLinks(node.children) };
  });
}

/** Leaves to the sentence its full stop, and a closing parenthesis that the address did not open. */
function withoutTrailingPunctuation(address) {
  let strayParentheses = address.split(")").length - address.split("(").length;
  let end = address.length;
  for (; ; end -= 1) {
    const last = address[end - 1];
    if (last === ")" && strayParentheses > 0) strayParentheses -= 1;
    else if (!".,:;!?'*_~".includes(last)) return address.slice(0, end);
  }
}

function joinStrings(nodes) {
  const joined = [];
  for (const node of nodes) {
    if (typeof node === "string" && typeof joined.at(-1) === "string") joined[joined.length - 1] += node;
    else if (node !== "") joined.push(node);
  }
  return joined;
}
