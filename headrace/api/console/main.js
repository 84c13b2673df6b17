// Signs in, starts the two views, and shows the one that the address names.

import {showConversation, startChat} from "./chat.js";
import {showCluster} from "./cluster.js";
import {byId} from "./dom.js";
import {watchCluster} from "./monitor.js";
import {signIn} from "./session.js";
import {offerModels} from "./settings.js";

function showView() {
  const [view, conversationId] = location.hash.slice(1).split("/");
  const shown = view === "cluster" ? "cluster" : "chat";
  for (const name of ["chat", "cluster"]) {
    byId(name).hidden = name !== shown;
    byId(`to-${name}`).ariaCurrent = name === shown ? "page" : null;
  }
  if (shown === "chat") showConversation(conversationId);
  else scrollTo(0, 0);
}

startChat(await signIn());
addEventListener("hashchange", showView);
byId("main").hidden = byId("views").hidden = false;
showView();
if (!byId("chat").hidden) byId("message").focus();
watchCluster(state => {
  showCluster(state);
  if (state.cluster) offerModels(state.cluster.models);
});
