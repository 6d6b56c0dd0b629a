// One page of the list of runs. The server searches, sorts and keeps the selection.
// Whatever comes from a run is only ever set as text.
const COLUMNS = {
  name: "Name", script: "Script", state: "State", verdict: "Verdict",
  return: "Final return", settings: "Settings that differ", started: "When and where",
}
const FIRST_DOWNWARDS = ["return", "started"]
const FOLDED_SETTINGS = 6

const LIST = `<div class="bar-place"><div class="bar line"><span class="count" role="status"></span>
    <span class="line"><button data-do="overlay">Overlay</button><button data-do="compare">Compare</button>
      <button data-do="delete" class="danger">Delete ticked</button><button data-do="untick">Untick all</button></span>
    <div class="notice" role="status"></div></div></div>
  <div class="list"><table aria-label="Runs"><thead><tr>
    <th class="tick"><label><input type="checkbox" aria-label="Tick all on this page"><span>Tick all on this page</span></label></th>
    ${Object.entries(COLUMNS).map(([name, title]) => `<th class="${name}"><button>${title}</button></th>`).join("")}
    <th class="actions">Actions</th></tr></thead><tbody></tbody></table>
  <div class="empty"></div>
  <div class="pages line"><span></span><button>Previous page</button><button>Next page</button></div></div>
  <dialog class="renaming" aria-label="Rename this run"><form method="dialog"><h2>Rename this run</h2>
    <label>New name<input type="text"></label>
    <span class="faint">Its folder and its links stay as they are. An empty name gives back the first one.</span>
    <div class="line"><button type="button">Cancel</button><button>Save name</button></div></form></dialog>
  <dialog class="deleting" aria-label="Delete runs"><h2></h2><ul></ul>
    <div class="line"><button autofocus></button><button class="danger"></button></div></dialog>`
const ROW = `<td class="tick"><label><input type="checkbox"></label></td>
  <td class="name"><a></a> <span class="faint"></span></td>
  <td class="script"><span></span> <span class="faint"></span></td>
  <td class="state"></td>
  <td class="verdict-of-run"><span></span> <code class="faint"></code></td>
  <td class="return"><span></span> <span class="faint"></span></td>
  <td class="settings"></td>
  <td class="started"><span></span> <span class="faint"></span></td>
  <td class="actions"><div class="line"><a class="button">Open</a><button>Rename</button>
    <button class="danger">Delete</button><button>Resume</button></div></td>`

const make = (tag, properties) => Object.assign(document.createElement(tag), properties)

// Rewriting an unchanged text would end a selection of it. A path may wrap after each slash.
function write(node, text) {
  if (node.textContent != text) node.replaceChildren(...text.split(/(?<=\/)/).flatMap((part) => [part, make("wbr")]))
}

function drawSettings(cell, settings, most) {
  cell.replaceChildren(...settings.slice(0, most).flatMap((text) => [make("code", {textContent: text}), " "]))
  if (settings.length > most) {
    const onclick = () => drawSettings(cell, settings, Infinity)
    cell.append(make("button", {textContent: `${settings.length - most} more`, onclick}))
  }
}

// A row's elements last as long as its run is listed, so an update takes no click and no focus.
function fill(tr, row, send, askForName) {
  const [tick, name, script, state, verdict, finalReturn, settings, started, actions] = tr.cells
  const [open, rename, remove, resume] = actions.firstChild.children
  const pairs = [[name, row.name], [script, row.script], [verdict, row.verdict], [finalReturn, row.return], [started, row.started]]
  for (const [cell, texts] of pairs) texts.forEach((text, at) => write(cell.children[at], text))
  write(state, row.state)
  verdict.firstChild.className = `badge ${row.tone}`
  if (settings.drawn != String(row.settings)) drawSettings(settings, row.settings, FOLDED_SETTINGS)
  settings.drawn = String(row.settings)
  for (const cell of [script, finalReturn, settings]) cell.classList.toggle("is-empty", !cell.textContent.trim())

  const {key, label} = row
  Object.assign(tick.querySelector("input"), {
    checked: row.is_ticked,
    ariaLabel: `Tick ${label}`,
    onchange: ({target}) => send(target.checked ? "tick" : "untick", {keys: [key]}),
  })
  for (const link of [name.firstChild, open]) {
    link.href = row.link
    link.onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return
      event.preventDefault()
      send("open", {keys: [key]})
    }
  }
  for (const control of [open, rename, remove, resume]) control.ariaLabel = `${control.textContent} ${label}`
  Object.assign(rename, {hidden: !row.may_change, onclick: () => askForName(row)})
  Object.assign(remove, {hidden: !row.may_change, onclick: () => send("delete", {keys: [key]})})
  Object.assign(resume, {hidden: !row.may_resume, onclick: () => send("resume", {keys: [key]})})
}

export function render({model, el}) {
  el.innerHTML = LIST
  const find = (selector) => el.querySelector(selector)
  const send = (action, details) => model.send_msg({action, ...details})
  const [body, all, renaming, deleting] = ["tbody", "th input", ".renaming", ".deleting"].map(find)
  const [range, previous, next] = find(".pages").children
  const onTicked = [...el.querySelectorAll("[data-do]")]
  const rows = new Map()

  // Far down the list, the buttons for ticked runs, and what they answer, stay at the screen's foot.
  const place = find(".bar-place")
  new IntersectionObserver((seen) => {
    const isAway = !seen.at(-1).isIntersecting
    place.style.minHeight = isAway ? `${place.offsetHeight}px` : ""
    place.classList.toggle("is-out-of-sight", isAway)
  }, {rootMargin: "-90px 0px 0px"}).observe(place)
  for (const button of onTicked) button.onclick = () => send(button.dataset.do)
  all.onchange = () => send(all.checked ? "tick" : "untick", {keys: [...rows.keys()]})
  for (const [button, step] of [[previous, -1], [next, 1]]) {
    button.onclick = () => {
      send("turn", {page: model.table.page + step})
      find(".list").scrollIntoView()
    }
  }
  for (const name in COLUMNS) {
    const [first, second] = FIRST_DOWNWARDS.includes(name) ? [`-${name}`, name] : [name, `-${name}`]
    find(`th.${name} button`).onclick = () => send("sort", {order: model.table.order == first ? second : first})
  }

  const field = renaming.querySelector("input")
  renaming.querySelector("[type=button]").onclick = () => renaming.close()
  field.oninput = () => {
    const {longest_name} = model.table
    field.setCustomValidity([...field.value].length > longest_name ? `A name may have ${longest_name} characters.` : "")
  }
  function askForName({key, name}) {
    field.value = name[0]
    field.oninput()
    field.form.onsubmit = () => send("rename", {keys: [key], name: field.value})
    renaming.showModal()
    field.select()
  }

  const [cancel, confirm] = deleting.querySelectorAll("button")
  cancel.onclick = () => deleting.close()
  model.on("question", () => {
    const {title, items, confirm: words, number} = model.question
    deleting.firstChild.textContent = title
    deleting.querySelector("ul").replaceChildren(...items.map(([label, about]) => {
      const item = make("li", {textContent: label})
      item.append(make("span", {className: "faint", textContent: about}))
      return item
    }))
    cancel.textContent = words ? "Cancel" : "Close"
    Object.assign(confirm, {hidden: !words, textContent: words})
    // The second half of a double click on Delete must not confirm it.
    confirm.onclick = ({detail}) => detail > 1 || (send("confirm", {number}), deleting.close())
    deleting.showModal()
  })

  function draw() {
    const {table} = model
    const keys = new Set(table.rows.map(({key}) => key))
    for (const [key, tr] of rows) {
      if (!keys.has(key)) rows.delete(key), tr.remove()
    }
    table.rows.forEach((row, at) => {
      if (!rows.has(row.key)) rows.set(row.key, make("tr", {innerHTML: ROW}))
      const tr = rows.get(row.key)
      fill(tr, row, send, askForName)
      if (body.children[at] != tr) body.insertBefore(tr, body.children[at] ?? null)
    })
    for (const name in COLUMNS) {
      find(`th.${name}`).ariaSort = {[name]: "ascending", [`-${name}`]: "descending"}[table.order] ?? null
    }
    all.checked = keys.size > 0 && table.rows.every((row) => row.is_ticked)
    for (const button of onTicked) button.disabled = !table.ticked
    find(".bar").classList.toggle("is-wanted", Boolean(table.ticked || table.notice))
    write(find(".count"), table.count)
    write(find(".notice"), table.notice)
    find(".notice").classList.toggle("refused", table.is_refusal)
    write(find(".empty"), table.empty)
    find(".empty").hidden = !table.empty
    find("table").hidden = !keys.size
    find(".bar .line").hidden = !(keys.size || table.ticked)
    write(range, `Page ${table.page} of ${table.pages}`)
    range.parentNode.hidden = table.pages < 2
    previous.disabled = table.page == 1
    next.disabled = table.page == table.pages
  }
  draw()
  model.on("table", draw)
}
