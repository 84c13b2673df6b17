// The API key: asking for it, keeping it, sending it, and signing out.

import {ROOT, request, sleep} from "./api.js";
import {byId, setText, showText} from "./dom.js";

const KEY_ITEM = `headrace-key ${ROOT.pathname}`; // one origin may have several clusters, under prefixes
const otherTabs = new BroadcastChannel(KEY_ITEM);

let key = inStorage("sessionStorage", "getItem") ?? inStorage("localStorage", "getItem") ?? "";
let tenant = null;
let signingIn = null; // a promise, while the form is shown

/** Resolves to the caller's tenant, once the gateway accepts the key or needs none. */
export async function signIn() {
  byId("sign-out").onclick = () => {
    otherTabs.postMessage("sign out");
    signOut();
  };
  otherTabs.onmessage = signOut;
  while (tenant === null) {
    try {
      ({tenant} = await call("GET", "console/tenant"));
    } catch (error) {
      showText(byId("outage"), `${error.message} Trying again.`);
      await sleep(2000);
    }
  }
  byId("sign-out").hidden = !key;
  return tenant;
}

/** A request with the key. If that is refused, it waits for the sign-in form and is sent again. */
export async function call(method, path, options = {}) {
  for (;;) {
    await signingIn;
    const sentKey = key;
    try {
      return await request(method, path, {...options, key: sentKey});
    } catch (error) {
      if (!isWrongKey(error)) throw error;
      if (sentKey === key) signingIn ??= askForKey();
    }
  }
}

const isWrongKey = error => error.isOwn && error.status === 401;

async function askForKey() {
  setText(byId("sign-in-problem"), key ? "The cluster no longer accepts your key." : "");
  forgetKey();
  showForm(true);
  const accepted = await new Promise(resolve => {
    byId("sign-in").onsubmit = event => {
      event.preventDefault();
      checkKey(byId("key").value.trim(), resolve);
    };
  });
  inStorage(byId("remember").checked ? "localStorage" : "sessionStorage", "setItem", accepted.key);
  if (tenant !== null && accepted.tenant !== tenant) {
    location.reload();
    return new Promise(() => {}); // the calls that wait are the last tenant's
  }
  key = accepted.key;
  showForm(false);
  signingIn = null;
}

async function checkKey(typed, accept) {
  setText(byId("sign-in-problem"), "");
  try {
    accept({key: typed, ...(await request("GET", "console/tenant", {key: typed}))});
  } catch (error) {
    setText(byId("sign-in-problem"), isWrongKey(error) ? "That key is wrong." : error.message);
    byId("key").focus();
    byId("key").select();
  }
}

function showForm(isShown) {
  document.body.classList.toggle("signed-out", isShown);
  byId("sign-in").hidden = !isShown;
  byId("sign-out").hidden = isShown;
  byId("key").value = "";
  byId(isShown ? "key" : "message").focus();
}

function signOut() {
  forgetKey();
  location.reload();
}

function forgetKey() {
  key = "";
  inStorage("sessionStorage", "removeItem");
  inStorage("localStorage", "removeItem");
}

/** Where storage is full or switched off, the key lasts until a reload. */
function inStorage(area, method, ...values) {
  try {
    return window[area][method](KEY_ITEM, ...values);
  } catch {
    return null;
  }
}
