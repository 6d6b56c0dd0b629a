// Runs when the page has loaded, and whenever the server has a new link for the view in front.
// The tab's sessionStorage keeps each view's last link, and gives them all to the next page.
const key = `workbench-links:${location.pathname}`
const [link, isPartlyUnused] = query.tags
if (link) {
  // Replaced rather than pushed: each change of a setting would otherwise be a step of Back.
  const theme = new URLSearchParams(location.search).get("theme")
  history.replaceState(null, "", `?${link}${theme ? `&${new URLSearchParams({theme})}` : ""}`)
}
try {
  const links = JSON.parse(sessionStorage.getItem(key)) ?? {}
  if (link) {
    const view = new URLSearchParams(link).get("view")
    delete links[view]  // So that the newest comes last.
    links[view] = isPartlyUnused ? `${link}&unused=1` : link
  }
  sessionStorage.setItem(key, JSON.stringify(links))
  if (cb_obj !== query) earlier.tags = Object.values(links)
} catch {
  // The storage is blocked, so only the view in front outlasts a reload.
}
