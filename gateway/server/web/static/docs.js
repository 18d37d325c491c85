// The API reference: Swagger UI, fed with openapi.json.

import { Api } from "./api.js";
import { byId, problem } from "./dom.js";
import { markdown } from "./markdown.js";

const api = new Api(byId("key"), load);

/** Fits Swagger UI to the page. */
function pagePlugin({ React }) {
  // Its own component assigns to innerHTML, which the Content-Security-Policy forbids.
  function Markdown({ source }) {
    const fill = (node) => node?.replaceChildren(...markdown(String(source ?? "")));
    return React.createElement("div", { className: "renderedMarkdown", ref: fill });
  }
  const Nothing = () => null;
  return {
    components: {
      Markdown,
      // The page has one field for the key, which fetching the document needs too.
      AuthorizeBtnContainer: Nothing,
      authorizeOperationBtn: Nothing,
    },
  };
}

function withKey(request) {
  Object.assign(request.headers, api.keyHeaders());
  return request;
}

function show(spec) {
  // Relative to the page, so that requests work under a proxy's prefix.
  const servers = [{ url: new URL(".", location).href }];
  SwaggerUIBundle({
    domNode: byId("reference"),
    spec: { ...spec, servers },
    plugins: [pagePlugin],
    requestInterceptor: withKey,
    // Keeps the key out of the curl command that is shown.
    showMutatedRequest: false,
    // The badge would send the document's address to swagger.io.
    validatorUrl: null,
    // Shows the meaning of each field without a click.
    defaultModelExpandDepth: 2,
    deepLinking: true,
    showExtensions: true,
    tryItOutEnabled: true,
  });
}

async function load() {
  try {
    const response = await api.request("openapi.json");
    const spec = await response.json();
    byId("failure").replaceChildren();
    if (!byId("reference").hasChildNodes()) show(spec);
  } catch (error) {
    byId("failure").replaceChildren(problem("The reference cannot be loaded", error.message));
  }
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const followTheme = () => document.documentElement.classList.toggle("dark-mode", prefersDark.matches);
prefersDark.addEventListener("change", followTheme);
followTheme();
load();
