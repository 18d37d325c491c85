// The replies that this tab is receiving, whichever chat is open.

import { Generation } from "./generation.js";
import { busyChatIds } from "./storage.js";

export class Replies {
  #api;
  #onChange;
  // The chat and the generation of each reply.
  #arriving = new Map();

  /** `onChange` takes a chat and a version. */
  constructor(api, onChange) {
    this.#api = api;
    this.#onChange = onChange;
  }

  isArriving(reply) {
    return this.#arriving.get(reply)?.generation.hasOwnSource ?? false;
  }

  /** Fills in a version's reply. Without a body, it joins the stream that is under way. */
  receive(chat, version, body) {
    const { reply } = version;
    const generation = new Generation(this.#api, reply, () => {
      if (reply.state !== "streaming") {
        this.#arriving.delete(reply);
        this.#noteBusyChats();
      }
      this.#onChange(chat, version);
    });
    this.#arriving.set(reply, { chat, generation });
    this.#noteBusyChats();
    generation.run(body);
  }

  /** Joins a chat's replies that another tab, or an earlier visit, began. */
  resume(chat) {
    for (const version of chat.versions) {
      const { reply } = version;
      if (reply.state === "streaming" && !this.#arriving.has(reply)) this.receive(chat, version, null);
    }
  }

  /** Stops waiting for those of a chat's replies that another tab's have replaced. */
  dropReplaced(merged) {
    for (const [reply, { chat, generation }] of this.#arriving) {
      if (chat !== merged || chat.versions.some((version) => version.reply === reply)) continue;
      generation.drop();
      this.#arriving.delete(reply);
    }
    this.#noteBusyChats();
  }

  stop(reply) {
    this.#arriving.get(reply)?.generation.stop();
  }

  #noteBusyChats() {
    busyChatIds.write([...this.#arriving.values()].map(({ chat }) => chat.id));
  }
}
