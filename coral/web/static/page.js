// Keeps a page current, and sends its forms to the JSON API. It never puts text into a page as markup.

const notice = document.getElementById("notice");
const clock = new Intl.DateTimeFormat(undefined, {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23",
});
// What the reader has changed stays as it is.
const THEIRS = new Set(["open", "style", "aria-busy"]);
const LOST = "The dashboard's server has stopped, so this page no longer updates. `coral ui` starts another.";
let noticeTimer;

function tell(text, kind = "") {
  clearTimeout(noticeTimer);
  Object.assign(notice, { textContent: text, className: kind, hidden: !text });
  if (kind === "done") noticeTimer = setTimeout(tell, 5000, "");
}

function showLocalTimes(root) {
  for (const time of root.querySelectorAll("time")) time.textContent = clock.format(new Date(time.dateTime));
}

const isAlike = (old, fresh) => old?.nodeName === fresh.nodeName && old.id === fresh.id;

// Changes only what differs, so that focus, scrolling, selections and half-written forms are kept.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (THEIRS.has(name) || old.getAttribute(name) === value) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const chosen = old.nodeName === "SELECT" ? old.value : null;
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const named = child.id && [...old.children].find((each) => each.id === child.id);
    while (named && next !== named && next) [next] = [next.nextSibling, next.remove()];
    if (isAlike(next, child)) {
      morph(next, child);
      next = next.nextSibling;
    } else {
      old.insertBefore(child, next);
    }
  }
  while (next) [next] = [next.nextSibling, next.remove()];
  // If that option has gone, this chooses none.
  if (chosen !== null && old.value !== chosen) old.value = chosen;
}

async function redraw() {
  const response = await fetch(location.href);
  if (!response.ok) return;
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  const [main, freshMain] = [document, fresh].map((each) => each.getElementById("main"));
  showLocalTimes(fresh);
  document.body.dataset.version = fresh.body.dataset.version;
  morph(document.getElementById("top"), fresh.getElementById("top"));
  // A decision is on what was read, so a reviewed Fork is never swapped for a later one.
  if (main.dataset.hold && main.dataset.hold !== freshMain.dataset.hold) {
    return tell("This Fork has changed since you opened it. Reload to review it as it is now.", "error");
  }
  const tail = main.querySelector("[data-tail]");
  const wasAtEnd = !tail || tail.scrollHeight - tail.scrollTop - tail.clientHeight < 40;
  morph(main, freshMain);
  if (wasAtEnd) scrollToEnd();
}

let drawing = Promise.resolve();
let isDue = false;

function refresh() {
  if (!isDue) drawing = drawing.then(() => ((isDue = false), redraw())).catch(() => {});
  isDue = true;
  return drawing;
}

function scrollToEnd() {
  for (const tail of document.querySelectorAll("[data-tail]")) tail.scrollTop = tail.scrollHeight;
}

function showLost(isLost) {
  document.body.classList.toggle("lost", isLost);
  if (isLost || notice.textContent === LOST) tell(isLost ? LOST : "", "error");
}

let changes;

// Only while the page is in view, since a browser allows few connections to one server.
function follow() {
  changes?.close();
  if (document.hidden || !document.body.dataset.changes) return;
  changes = new EventSource(document.body.dataset.changes);
  changes.onmessage = ({ data }) => data !== document.body.dataset.version && refresh();
  changes.onopen = () => showLost(false);
  changes.onerror = () => setTimeout(() => changes.readyState !== EventSource.OPEN && !document.hidden && showLost(true), 1000);
}

function bodyOf(form, button) {
  const body = {};
  for (const field of form.querySelectorAll("[name]")) {
    const isBox = field.type === "checkbox";
    if (field.dataset.only && field.dataset.only !== button?.value) continue;
    if (!("list" in field.dataset)) body[field.name] = isBox ? field.checked : field.value;
    else if (!isBox || field.checked) (body[field.name] ??= []).push(field.value);
  }
  return JSON.stringify(body);
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  const { post, confirm: question, done, then } = { ...form.dataset, ...event.submitter?.dataset };
  if (!post) return;
  event.preventDefault();
  if (form.ariaBusy || (question && !confirm(question))) return;
  form.ariaBusy = "true";
  tell("Working…");
  try {
    const headers = { "Content-Type": "application/json" };
    const response = await fetch(post, { method: "POST", headers, body: bodyOf(form, event.submitter) });
    const answer = await response.json();
    if (!response.ok) return tell(answer.error, "error");
    if (then) return location.assign(then.replace("/FORK?", `/${answer.forkId}?`));
    for (const text of form.querySelectorAll("textarea")) text.value = "";
    tell(done, "done");
    await refresh();
  } catch {
    tell("The server did not answer. See `coral status` for what became of this.", "error");
  } finally {
    form.ariaBusy = null;
  }
});

document.addEventListener("input", ({ target }) => {
  if (target.dataset.sets) target.form.elements[target.dataset.sets].value = target.value;
});

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input, textarea, select");
  if (event.key === "Escape") tell("");
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.closest("#compose")?.requestSubmit();
  if (event.key === "/" && !isTyping && document.querySelector("[type=search]")) {
    event.preventDefault();
    document.querySelector("[type=search]").select();
  }
});

notice.addEventListener("dblclick", () => tell(""));
document.addEventListener("visibilitychange", follow);
showLocalTimes(document);
scrollToEnd();
follow();
