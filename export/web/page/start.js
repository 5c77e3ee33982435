// Export inlines this in index.html, so that it runs even if every other download fails.

const SLOW_LOAD_MS = 20000;
const getElement = (id) => document.getElementById(id);

getElement("reload").addEventListener("click", () => location.reload());
getElement("status").textContent = "Loading. The first visit downloads 10 MB or more…";
const slowLoadTimer = setTimeout(() => {
  getElement("status").textContent = "Still loading. On a slow connection, wait. Otherwise, reload the page.";
  getElement("reload").hidden = false;
}, SLOW_LOAD_MS);

try {
  const app = await import("./app.js");
  await app.start();
  getElement("reload").hidden = true;
} catch (error) {
  console.error(error);
  const defaultMessage = "Part of this page could not be loaded. Check your connection, then reload the page.";
  getElement("error").textContent = error?.name === "Failure" ? error.message : defaultMessage;
  getElement("error").hidden = false;
  getElement("pickers").hidden = true;
  getElement("reload").hidden = false;
  getElement("reload").focus();
}
clearTimeout(slowLoadTimer);
getElement("status").textContent = "";
