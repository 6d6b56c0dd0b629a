// Measures the page as it is drawn, and lists what a reader could not read.
() => {
  const found = new Set()
  const note = (fault, what) => found.add(`${fault}: ${what.trim().slice(0, 60)}`)
  const screen = document.documentElement.clientWidth
  const parent = (node) => node.parentElement ?? node.parentNode?.host
  const upward = (el) => (el ? [el, ...upward(parent(el))] : [])
  const within = (el, selector) => upward(el).some((each) => each.matches(selector))
  const SCROLLS = ".table, .code, .ace_editor, input, textarea"

  function* walk(root) {
    for (const el of root.children) {
      if (getComputedStyle(el).display == "none") continue
      if (el.checkVisibility({visibilityProperty: true, opacityProperty: true})) yield el
      yield* walk(el)
      if (el.shadowRoot) yield* walk(el.shadowRoot)
    }
  }

  const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true})
  function luminance(layers) {
    for (const [colour, alpha] of [["white", 1], ...layers]) {
      Object.assign(pen, {fillStyle: colour, globalAlpha: alpha})
      pen.fillRect(0, 0, 1, 1)
    }
    const linear = (x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4)
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((x) => linear(x / 255))
    return 0.2126 * r + 0.7152 * g + 0.0722 * b
  }
  function contrast(colour, opacity, grounds) {
    const under = grounds.map((ground) => [ground, 1])
    const [a, b] = [luminance(under), luminance([...under, [colour, opacity]])]
    return (Math.max(a, b) + 0.05) / (Math.min(a, b) + 0.05)
  }

  function measureText(node, el) {
    const text = node.data
    const rectangles = (from, to) => {
      const range = new Range()
      range.setStart(node, from)
      range.setEnd(node, to)
      return [...range.getClientRects()].filter((box) => box.width)
    }
    const outside = (box) => box.left < -1 || box.right > screen + 1
    if (!within(el, SCROLLS) && rectangles(0, text.trimEnd().length).some(outside)) note("off the screen", text)
    for (const {0: word, index} of text.matchAll(/(?<!\S)\p{L}[\p{L}_]{1,24}(?=[.,:;?]?(\s|$))/gu)) {
      const lines = new Set(rectangles(index, index + word.length).map((box) => Math.round(box.top)))
      if (lines.size > 1) note("broken word", word)
    }
    if (/(^|[\s(])-?(nan|inf|None)(?![\w\]-])|NaN to NaN/.test(text) && !within(el, "code, .code, th")) note("no number", text)
    if (within(el, ".Mui-disabled, :disabled, .withheld, .ace_editor")) return
    const styles = upward(el).map((each) => getComputedStyle(each)).reverse()
    const opacity = styles.reduce((product, style) => product * style.opacity, 1)
    const grounds = styles.map((style) => style.backgroundColor)
    if (contrast(styles.at(-1).color, opacity, grounds) < 4.5) note("faint", text)
  }

  for (const el of [document.documentElement, ...walk(document.body)]) {
    const {overflowX} = getComputedStyle(el)
    const clips = overflowX != "visible" || el == document.documentElement
    const isNotch = within(el, "fieldset[aria-hidden]")
    if (clips && el.scrollWidth > el.clientWidth + 1 && el.clientWidth > 1 && !isNotch && !within(el, SCROLLS)) {
      if (!el.matches(".MuiSwitch-root, .MuiLinearProgress-root, .MuiTouchRipple-root, .bk-CartesianFrame")) note("too wide", el.textContent || el.className)
    }
    if (el.matches(".bk-panel-models-layout-Column") && el.scrollHeight > el.clientHeight + 12) note("overlaps the next", el.className)
    for (const node of el.childNodes) {
      if (node.nodeType == Node.TEXT_NODE && node.data.trim() && !isNotch) measureText(node, el)
    }
  }

  for (const view of Bokeh.index.query((each) => each.frame && each.canvas_view)) {
    const {model, frame, el} = view
    if (!el.checkVisibility()) continue
    const [box, name] = [el.getBoundingClientRect(), model.title.text]
    if (box.left < 0 || box.right > screen + 1) note("plot off the screen", name)
    if (frame.bbox.width < 100 || frame.bbox.height < 40) note("plot too small", name)
    pen.font = `12.6px ${model.title.text_font}`
    if (frame.bbox.left + pen.measureText(name).width > box.width - 18) note("title cut off", name)
    if (contrast(model.title.text_color, 1, [model.border_fill_color]) < 4.5) note("faint title", name)
    if (!/auto|pan-y/.test(getComputedStyle(view.canvas_view.events_el).touchAction)) note("holds a finger", name)
    for (const legend of view.views.query((each) => each.model.type == "Legend")) {
      if (legend.grid_el.getBoundingClientRect().right > box.right + 1) note("legend cut off", name)
    }
  }
  return [...found]
}
