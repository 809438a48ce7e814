// Makes a container in Azurite, and prints a SAS token for the account that lasts a day.
// Usage: node azurite.js ENDPOINT ACCOUNT KEY CONTAINER
const { createHmac } = require("node:crypto");

const [endpoint, account, key, container] = process.argv.slice(-4);
const expiry = new Date(Date.now() + 24 * 3600 * 1000).toISOString().replace(/\.\d+/, "");
const fields = { sp: "rwdlac", ss: "b", srt: "sco", se: expiry, sv: "2019-12-12" };
// The empty lines are the start, the addresses and the protocol, which the token leaves open.
const signed = [account, fields.sp, fields.ss, fields.srt, "", fields.se, "", "", fields.sv, ""].join("\n");
const sig = createHmac("sha256", Buffer.from(key, "base64")).update(signed).digest("base64");
const token = new URLSearchParams({ ...fields, sig }).toString();

fetch(`${endpoint}/${container}?restype=container&${token}`, { method: "PUT" }).then(async (answer) => {
  if (!answer.ok) {
    throw new Error(await answer.text());
  }
  console.log(token);
});
