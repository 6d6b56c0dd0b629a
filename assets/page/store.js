// The browser's half of views/common/browser_store.py. It runs once the page is ready, to hand the
// stored values over, and then for each batch of writes. `stored.tags` is [works, [[key, text], …]].
const PREFIX = "workbench:"

// Storage that is blocked or full throws, even when it is only named.
function attempt(action) {
  try {
    stored.tags = [true, action()]
  } catch {
    stored.tags = [false, []]
  }
}

// The shortest first, so that one huge value does not crowd out the rest.
function entries(keys) {
  let size = 0
  return keys
    .filter((key) => key?.startsWith(PREFIX))
    .map((key) => [key.slice(PREFIX.length), localStorage.getItem(key)])
    .sort((a, b) => (a[1]?.length ?? 0) - (b[1]?.length ?? 0))
    .filter(([key, text]) => (size += key.length + (text?.length ?? 0)) <= limit)
}

if (cb_obj.name != "writes") {
  attempt(() => entries(Object.keys(localStorage)))
  addEventListener("storage", ({key}) => attempt(() => entries([key])))
} else {
  attempt(() => {
    for (const [key, text] of cb_obj.tags[1]) {
      if (text === null) localStorage.removeItem(PREFIX + key)
      else localStorage.setItem(PREFIX + key, text)
    }
    return []
  })
}
