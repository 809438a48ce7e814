// Makes a container in Azurite, and prints a SAS token for it that lasts a day.
// Usage: node azurite.js ENDPOINT ACCOUNT KEY CONTAINER
const { createHmac } = require("node:crypto");

const [endpoint, account, key, container] = process.argv.slice(-4);
const se = new Date(Date.now() + 24 * 3600 * 1000).toISOString().replace(/\.\d+/, "");
const sv = "2019-12-12";
const sp = "racwdl";

// An empty line is a field that the token leaves open.
function token(fields, lines) {
  const sig = createHmac("sha256", Buffer.from(key, "base64")).update(lines.join("\n")).digest("base64");
  return new URLSearchParams({ sp, se, sv, ...fields, sig }).toString();
}

const forAccount = token({ ss: "b", srt: "c" }, [account, sp, "b", "c", "", se, "", "", sv, ""]);
const resource = `/blob/${account}/${container}`;
const forContainer = token({ sr: "c" }, [sp, "", se, resource, "", "", "", sv, "c", "", "", "", "", "", ""]);

fetch(`${endpoint}/${container}?restype=container&${forAccount}`, { method: "PUT" }).then(async (answer) => {
  if (!answer.ok) {
    throw new Error(await answer.text());
  }
  console.log(forContainer);
});
