// Bokeh lays out every plot of the page again for each element that changes size, and a new row
// changes the size of dozens. Once for each frame is enough.
{
  const {prototype} = Bokeh.require("models/layouts/layout_dom").LayoutDOMView
  const afterResize = prototype._after_resize
  const roots = new Set()

  const layOut = () => {
    const due = [...roots]
    roots.clear()
    due.filter((root) => root.el.isConnected).forEach((root) => root.compute_layout())
  }

  function later() {
    let root = this
    while (root.is_managed) root = root.parent
    if (!roots.size) requestAnimationFrame(layOut)
    roots.add(root)
  }

  prototype._after_resize = function () {
    this.compute_layout = later
    try {
      afterResize.call(this)
    } finally {
      delete this.compute_layout
    }
  }
}

// A plot's canvas takes no keys and has no name, so the Tab key passes on to its question mark.
{
  const {prototype} = Bokeh.require("models/canvas/canvas").CanvasView
  const {initialize} = prototype
  prototype.initialize = function () {
    initialize.call(this)
    this.events_el.tabIndex = -1
  }
}

// Each element keeps its styles in a shadow root, which no sheet of the document reaches. Giving
// each the page's sheet here saves sending a copy with every model. PAGE_STYLE is page.css.
{
  const sheet = new CSSStyleSheet()
  sheet.replaceSync(PAGE_STYLE)
  const {prototype} = Bokeh.require("core/dom_view").DOMComponentView
  const {initialize} = prototype
  prototype.initialize = function () {
    initialize.call(this)
    this.shadow_el.adoptedStyleSheets = [sheet]
  }
}

// Only the browser knows how wide a plot's axis and title are. The styles need that to wrap a row
// before a title runs into its question mark, and a legend before it leaves its plot.
{
  const NARROWEST_FRAME = 150, QUESTION_MARK = 24
  const pen = document.createElement("canvas").getContext("2d")
  const {prototype} = Bokeh.require("models/plots/plot_canvas").PlotView
  const afterLayout = prototype._after_layout
  prototype._after_layout = function () {
    afterLayout.call(this)
    const {style} = this.el
    // It only grows, lest a row wrap and unwrap as the numbers on a live axis change.
    const axis = Math.max(this.frame.bbox.left, parseFloat(style.getPropertyValue("--axis-width")) || 0)
    pen.font = `12.6px ${this.model.title?.text_font}`
    const title = pen.measureText(this.model.title?.text ?? "").width + QUESTION_MARK
    style.setProperty("--axis-width", `${axis}px`)
    style.setProperty("--least-width", `${Math.ceil(axis + Math.max(title, NARROWEST_FRAME))}px`)
  }
}
