// One folder of the server's disk. Names are only ever set as text.
const STYLE = `
  .box { border: 1px solid #8a939b88; border-radius: 4px; font-size: 13px; }
  .bar { display: flex; gap: 6px; align-items: center; padding: 6px 8px 0; }
  .bar label { margin-left: auto; white-space: nowrap; }
  .bar label input { margin: 0 4px 0 0; vertical-align: -2px; }
  button, input { font: inherit; color: inherit; background: none; }
  button { cursor: pointer; }
  button:hover { background: #8a939b33; }
  button:disabled { opacity: 0.4; cursor: default; background: none; }
  .bar button, .part { padding: 4px 10px; border: 1px solid #8a939b88; border-radius: 4px; }
  .part { flex: 1; min-width: 0; }
  .part::placeholder { color: inherit; opacity: 0.7; }
  .folder, .remark { padding: 6px 8px; overflow-wrap: anywhere; }
  .folder { font-weight: 600; }
  .remark:empty { display: none; }
  .entries { max-height: 230px; overflow-y: auto; border-top: 1px solid #8a939b44; }
  .entries button { display: flex; gap: 6px; width: 100%; padding: 5px 8px; border: 0;
                    text-align: left; overflow-wrap: anywhere; outline-offset: -2px; }
  svg { flex: none; width: 16px; height: 16px; fill: none; stroke: currentColor; opacity: 0.7; }`
const FOLDER = `<svg viewBox="0 0 16 16" aria-hidden="true"><path d="M1.5 3.5h4l2 2h7v8h-13z" fill="#e69f00"/></svg>`
const FILE = `<svg viewBox="0 0 16 16" aria-hidden="true"><path d="M3.5 1.5h6l3 3v10h-9zM9.5 1.5v3h3"/></svg>`

export function render({model, el}) {
  el.innerHTML = `<style>${STYLE}</style><div class="box" role="group" aria-label="Files on the server">
    <div class="bar"><button class="up">Up</button><button class="home">Home</button>
      <label><input type="checkbox" class="every">All files</label></div>
    <div class="bar"><input class="part" placeholder="Filter by name" aria-label="Filter by name"></div>
    <div class="folder"></div><div class="entries"></div><div class="remark" role="status"></div></div>`
  const [up, home, every, part, folder, entries, remark] =
    ["up", "home", "every", "part", "folder", "entries", "remark"].map((name) => el.querySelector(`.${name}`))

  const list = (path) => model.send_msg({folder: path, part: part.value, every: every.checked})
  const enter = (path) => { part.value = ""; list(path) }
  up.onclick = () => enter(model.listing.parent)
  home.onclick = () => enter("~")
  part.oninput = every.onchange = () => list(model.listing.folder)

  const row = ({name, path, is_folder}) => {
    const button = document.createElement("button")
    button.innerHTML = is_folder ? FOLDER : FILE
    button.append(is_folder ? `${name}/` : name)
    // The second half of a double click would land on whatever the new folder has in this place.
    button.onclick = ({detail}) => detail > 1 || (is_folder ? enter(path) : model.send_msg({file: path}))
    return button
  }
  const draw = () => {
    const {listing} = model
    const hadFocus = entries.matches(":focus-within")
    folder.textContent = listing.folder ?? "Reading…"
    remark.textContent = listing.remark ?? ""
    up.disabled = listing.folder == listing.parent
    entries.replaceChildren(...(listing.entries ?? []).map(row))
    entries.scrollTop = 0
    if (hadFocus) (entries.firstChild ?? up).focus()
  }
  draw()
  model.on("listing", draw)
}
