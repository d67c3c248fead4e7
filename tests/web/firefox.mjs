// A person's walk through the page in Firefox. Prints what was seen on the way.
import puppeteer from "puppeteer-core";

const { firefox, preferences, url, token, notebook, patience } = JSON.parse(process.argv[1]);
const browser = await puppeteer.launch({ browser: "firefox", executablePath: firefox, extraPrefsFirefox: preferences, timeout: patience });
const seen = { errors: [] };

try {
  const page = await browser.newPage();
  page.setDefaultTimeout(patience);
  page.on("pageerror", ({ message }) => seen.errors.push(message));
  await page.setViewport({ width: 1000, height: 2400 });
  const click = (selector, options) => page.locator(selector).click(options);
  const text = (selector, within = page) => within.$eval(selector, (element) => element.textContent.trim());
  const until = (selector, pattern, within = page) =>
    within.waitForFunction(
      (selector, pattern) => RegExp(pattern).test([...document.querySelectorAll(selector)].map((each) => each.textContent).join()),
      { polling: 100 },
      selector,
      pattern,
    );

  await page.goto(`${url}/notebooks/${notebook}`);
  await page.type("[name=token]", token);
  await Promise.all([page.waitForNavigation(), page.keyboard.press("Enter")]);
  await page.waitForSelector("#notebook:not([inert])");
  seen.fraction = await page.$$eval("mfrac mn", ([over, under]) => under.getBoundingClientRect().y > over.getBoundingClientRect().y);

  await click("[data-do=runAll]", { count: 2 });
  await until(".state", "^failed,skipped,skipped$");
  await page.evaluate(() => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File(["abc"], "in.txt"));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
  });
  await until("#uploading", "Added");
  await page.focus("[data-type=code]");
  await page.keyboard.press("Enter");
  await page.waitForSelector("textarea:focus");
  await page.keyboard.type("\nif text:\n");
  await page.keyboard.press("Tab");
  await page.keyboard.type("print(text.upper())");
  await page.keyboard.press("Escape");
  await until(".state", "^out of date,");
  await click("[data-do=runAll]");
  await until(".state", "^ok,ok,ok$");
  seen.output = await text(".output:has(pre)");

  async function activate() {
    const box = await page.$(".active:has(button)");
    await (await box.$("button")).click();
    return (await box.waitForSelector("iframe")).contentFrame();
  }
  const figure = await activate();
  await figure.waitForSelector(".bars .point");
  seen.bars = (await figure.$$(".bars .point")).length;
  page.removeAllListeners("pageerror"); // The probe is meant to breach the policy.
  const probe = await activate();
  await until("p", "refused", probe);
  seen.probe = await text("p", probe);

  await page.goto(`${url}/runs/new`);
  await page.type("[name=task]", "Übersetze die Rechnung");
  await page.reload();
  await Promise.all([page.waitForNavigation(), click("button.primary", { count: 2 })]);
  await until("#status", "completed");
  await page.goto(`${url}/runs`);
  await page.type("[name=q]", "rechnung UBERSETZE");
  await Promise.all([page.waitForNavigation(), page.keyboard.press("Enter")]);
  seen.runs = await page.$$eval(".rows strong", (all) => all.map((each) => each.textContent));
} finally {
  console.log(JSON.stringify(seen));
  await browser.close();
}
