// Runs the model beside the page, which so stays free to answer.
import { connect } from "./calls.mjs";
import { Engine } from "./engine.mjs";

const callPage = connect(self, new Engine((name) => callPage("read", name)));
