// The LaTeX that models write, as the browser's own MathML. Text only ever becomes text nodes.
const SIGNS = Object.fromEntries((
  "times × cdot ⋅ div ÷ pm ± mp ∓ le ≤ leq ≤ leqslant ≤ ge ≥ geq ≥ geqslant ≥ ne ≠ neq ≠ approx ≈ equiv ≡ sim ∼ cong ≅ " +
  "lt < gt > to → rightarrow → Rightarrow ⇒ implies ⟹ iff ⟺ Leftrightarrow ⇔ leftarrow ← mapsto ↦ in ∈ notin ∉ " +
  "subset ⊂ subseteq ⊆ cup ∪ cap ∩ setminus ∖ forall ∀ exists ∃ sum ∑ prod ∏ int ∫ mid ∣ nmid ∤ parallel ∥ perp ⊥ " +
  "circ ∘ ldots … dots … cdots ⋯ vdots ⋮ lfloor ⌊ rfloor ⌋ lceil ⌈ rceil ⌉ langle ⟨ rangle ⟩ lvert | rvert | " +
  "angle ∠ triangle △ therefore ∴ oplus ⊕ otimes ⊗ land ∧ lor ∨ neg ¬ ast ∗ star ⋆ prime ′ bmod mod mod mod"
).match(/\S+ \S+/g).map((pair) => pair.split(" ")));
const LETTERS = Object.fromEntries((
  "alpha α beta β gamma γ delta δ epsilon ϵ varepsilon ε zeta ζ eta η theta θ kappa κ lambda λ mu μ nu ν xi ξ pi π " +
  "rho ρ sigma σ tau τ phi ϕ varphi φ chi χ psi ψ omega ω Gamma Γ Delta Δ Theta Θ Lambda Λ Pi Π Sigma Σ Phi Φ " +
  "Omega Ω infty ∞ emptyset ∅ varnothing ∅ partial ∂ nabla ∇ ell ℓ"
).match(/\S+ \S+/g).map((pair) => pair.split(" ")));
const FUNCTIONS = /^(arc)?(sin|cos|tan|cot|sec|csc)h?$|^(log|ln|exp|min|max|gcd|lcm|lim|det|deg|arg|sup|inf)$/;
const ACCENTS = { overline: "‾", bar: "‾", hat: "^", widehat: "^", vec: "→", overrightarrow: "→", tilde: "~", dot: "˙" };
const SETS = { R: "ℝ", Z: "ℤ", N: "ℕ", Q: "ℚ", C: "ℂ" };
const FENCES = { pmatrix: "()", bmatrix: "[]", vmatrix: "||", cases: "{ " };
const own = (table, key) => (Object.hasOwn(table, key) ? table[key] : undefined);

function mathNode(tag, ...children) {
  const node = document.createElementNS("http://www.w3.org/1998/Math/MathML", tag);
  node.append(...children);
  return node;
}

function withAttribute(node, name, value) {
  node.setAttribute(name, value);
  return node;
}

function formula(source, display) {
  const tokens = source.match(/\\[A-Za-z]+|\\[^]|\s+|[^]/gu) || [];
  let at = 0;
  const peek = () => {
    while (at < tokens.length && !tokens[at].trim()) at++;
    return tokens[at];
  };
  const space = (width) => withAttribute(mathNode("mspace"), "width", width);
  const sign = (text) => withAttribute(mathNode("mo", text), "stretchy", "false");
  const fenced = (left, inner, right) => mathNode("mrow", mathNode("mo", left.trim()), inner, mathNode("mo", right.trim()));
  const fence = () => {
    const token = peek() ? tokens[at++] : ".";
    return token === "." ? " " : own(SIGNS, token.slice(1)) || token.at(-1);
  };

  function verbatim() {
    if (peek() !== "{") return tokens[at++] || "";
    const start = ++at;
    for (let depth = 1; at < tokens.length && depth; at++) depth += (tokens[at] === "{") - (tokens[at] === "}");
    return tokens.slice(start, at - 1).join("").replace(/\\([%$&#_ ])/g, "$1");
  }

  function row(...ends) {
    const items = [];
    while (peek() !== undefined && !ends.includes(peek())) {
      let item = peek() === "^" || peek() === "_" ? mathNode("mrow") : atom(true);
      const scripts = {};
      while (peek() === "^" || peek() === "_") scripts[tokens[at++]] = atom(false);
      if (scripts._ && scripts["^"]) item = mathNode("msubsup", item, scripts._, scripts["^"]);
      else if (scripts._ || scripts["^"]) item = mathNode(scripts._ ? "msub" : "msup", item, scripts._ || scripts["^"]);
      items.push(item);
    }
    return mathNode("mrow", ...items);
  }

  function table() {
    const name = verbatim(), rows = [[]];
    if (name === "array") verbatim();
    for (let end = ""; end !== "\\end" && end !== undefined; ) {
      rows.at(-1).push(mathNode("mtd", row("&", "\\\\", "\\end")));
      end = tokens[at++];
      if (end === "\\\\") rows.push([]);
    }
    verbatim();
    const grid = mathNode("mtable", ...rows.map((cells) => mathNode("mtr", ...cells))), pair = own(FENCES, name);
    return pair ? fenced(pair[0], grid, pair[1]) : grid;
  }

  function atom(wholeNumbers) {
    if (peek() === undefined) return mathNode("mrow");
    let token = tokens[at++];
    if (token === "{") {
      const inner = row("}");
      at++;
      return inner;
    }
    if (/^\d$/.test(token)) {
      while (wholeNumbers && /^\d$|^\.\d$/.test(tokens[at] === "." ? "." + tokens[at + 1] : tokens[at])) token += tokens[at++];
      return mathNode("mn", token);
    }
    if (token[0] !== "\\") return /\p{L}/u.test(token) ? mathNode("mi", token) : sign(token === "-" ? "−" : token);
    const name = token.slice(1);
    if (/^[dtc]?frac$/.test(name)) return mathNode("mfrac", atom(false), atom(false));
    if (/^[dt]?binom$/.test(name)) return fenced("(", withAttribute(mathNode("mfrac", atom(false), atom(false)), "linethickness", "0"), ")");
    if (name === "sqrt" && peek() !== "[") return mathNode("msqrt", atom(false));
    if (name === "sqrt") {
      at++;
      const degree = row("]");
      at++;
      return mathNode("mroot", atom(false), degree);
    }
    if (name === "left") {
      const left = fence(), inner = row("\\right");
      at++;
      return fenced(left, inner, fence());
    }
    if (name === "begin") return table();
    if (name === "boxed" || name === "fbox") return withAttribute(mathNode("mrow", atom(false)), "class", "boxed");
    if (name === "pmod") return mathNode("mrow", space("0.4em"), mathNode("mtext", "(mod\u00a0"), atom(false), sign(")"));
    if (name === "mathbb") return mathNode("mi", verbatim().replace(/[RZNQC]/g, (letter) => SETS[letter]));
    if (/^(text(bf|it|rm)?|mbox|operatorname)$/.test(name)) return mathNode("mtext", verbatim().replaceAll(" ", "\u00a0"));
    if (/^(math[a-z]+|boldsymbol)$/.test(name)) return atom(false);
    if (own(ACCENTS, name)) return withAttribute(mathNode("mover", atom(false), mathNode("mo", ACCENTS[name])), "accent", "true");
    if (own(SIGNS, name)) return sign(SIGNS[name]);
    if (own(LETTERS, name)) return mathNode("mi", LETTERS[name]);
    if (FUNCTIONS.test(name)) return mathNode("mrow", mathNode("mi", name), space("0.17em"));
    if (/^(q?quad|[,;: \\])$/.test(name)) return space(name.length > 1 ? "1em" : "0.25em");
    if (/^([bB]igg?[lr]?|displaystyle|limits|right|!)$/.test(name)) return mathNode("mrow");
    return name.length === 1 ? sign(name) : mathNode("mtext", token);
  }

  return withAttribute(mathNode("math", row()), "display", display ? "block" : "inline");
}

// "$5 and $6" is money: a formula has no space inside its dollar signs, unless it has a command, and no digit after.
const FORMULAS = new RegExp([
  /\$\$([^]{1,3000}?)\$\$/, /\\\[([^]{1,3000}?)\\\]/, /\\\(([^]{1,1000}?)\\\)/,
  /(?<!\\)\$((?:[^\s$](?:[^$\n]{0,500}[^\s$\\])?)|(?: [^$\n]{0,200}[\\^_=][^$\n]{0,300}))\$(?!\d)/,
  /(\\boxed\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})/, /(\\begin\{(?:align|equation)\*?\}[^]{1,3000}?\\end\{[a-z*]+\})/,
].map((each) => each.source).join("|"), "g");

function withMath(text) {
  const parts = [];
  let done = 0;
  for (const match of text.matchAll(FORMULAS)) {
    const display = Boolean(match[1] || match[2] || match[6]), before = text.slice(done, match.index);
    parts.push(display ? before.replace(/\n$/, "") : before);
    try {
      parts.push(formula(match.slice(1).find(Boolean), display));
    } catch {
      parts.push(match[0]); // nested past the stack's depth
    }
    done = match.index + match[0].length + (display && text[match.index + match[0].length] === "\n");
  }
  return [...parts, text.slice(done)];
}
