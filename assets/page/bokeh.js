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
