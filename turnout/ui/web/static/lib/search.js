// Searches that ignore case, accents and the order of the words.

// Letters whose accent Unicode does not split off.
const BARE = { ø: "o", ł: "l", đ: "d", ı: "i", ß: "ss", æ: "ae", œ: "oe" };

function folded(text) {
  const split = text.normalize("NFKD").toLowerCase();
  return split.replace(/[\u0300-\u036f]/g, "").replace(/[øłđıßæœ]/g, (letter) => BARE[letter]);
}

// Rules and flows hold a name such as bücher.example in its ASCII form.
function spellings(word) {
  const url = `http://${word}`;
  const isForeignName = /[^ -~]/.test(word) && URL.canParse(url);
  return isForeignName ? [folded(word), new URL(url).hostname] : [folded(word)];
}

/** A test of whether some texts, between them, hold every word of `query`. */
export function finder(query) {
  const words = query.split(/\s+/).filter(Boolean).map(spellings);
  return (...texts) => {
    if (!words.length) return true;
    const text = folded(texts.join("\n"));
    return words.every((forms) => forms.some((form) => text.includes(form)));
  };
}
