package mobilize.chat;

import static org.junit.Assert.assertArrayEquals;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertTrue;

import java.io.File;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Random;
import mobilize.android.Backend;
import mobilize.chat.State.Notice;
import mobilize.chat.State.Phase;
import mobilize.chat.Turn.Status;
import mobilize.support.Known;
import mobilize.support.Phone;
import org.json.JSONArray;
import org.json.JSONObject;
import org.junit.After;
import org.junit.Rule;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.annotation.Config;

/** The app without its screen: loading, the model's files, the saved chat, and closing at bad moments. */
@RunWith(RobolectricTestRunner.class)
@Config(sdk = 35)
public class ControllerTest {
    @Rule public final Phone phone = new Phone();
    private final List<Running> started = new ArrayList<>();

    private void push(String bundle) throws Exception {
        Path pushed = Path.of(phone.app.getString(R.string.pushed_folder), phone.app.getString(R.string.bundle_name));
        Files.deleteIfExists(pushed);
        Files.createSymbolicLink(pushed, Known.bundle(bundle).toPath());
    }

    private Running start(String bundle) throws Exception {
        push(bundle);
        started.add(new Running(phone.app));
        return started.get(started.size() - 1);
    }

    private Path file(String name) {
        return phone.app.getNoBackupFilesDir().toPath().resolve(name);
    }

    private static Turn last(State state) {
        return state.turns.get(state.turns.size() - 1);
    }

    @After
    public void close() throws Exception {
        for (Running app : started) {
            app.after(app.controller::close);
        }
    }

    @Test
    public void switchingThinkingNeverReloadsTheModel() throws Exception {
        Running app = start("puppet");
        app.open();
        app.phases.clear();
        assertEquals("思考 🤔", last(app.send("One?", true)).thought());
        assertEquals("", last(app.send("Two?", false)).thought());
        assertEquals("Third.", last(app.send("Three?", true)).answer());
        assertEquals(Phase.READY, app.open().phase); // as after a rotation
        assertFalse(app.phases.contains(Phase.LOADING));
    }

    @Test
    public void closingInMidReplyAndOpeningAtOnce() throws Exception {
        Running app = start("talker");
        app.open();
        for (int round = 1; round <= 10; round++) {
            app.talk();
            app.begin(app.controller::close);
            State state = app.open();
            assertEquals(Phase.READY, state.phase);
            assertEquals(round, state.turns.size());
            assertEquals(Status.STOPPED, last(state).status);
        }
    }

    @Test
    public void anyOrderOfTapsEndsAtRest() throws Exception {
        Running app = start("talker");
        ChatController taps = app.controller;
        Runnable send = () -> taps.send("Hi", false);
        Runnable pick = () -> taps.pick(app.source(Known.bundle("talker")));
        List<Runnable> tasks = List.of(send, send, send, pick, taps::newChat, () -> taps.chooseBackend(Backend.CPU));
        app.open();
        Random random = new Random(0);
        for (int i = 0; i < 120; i++) {
            int choice = random.nextInt(tasks.size() + 3);
            if (choice < tasks.size()) {
                app.begin(tasks.get(choice));
            } else if (choice == tasks.size()) {
                app.begin(taps::close);
                app.begin(taps::open);
            } else {
                taps.stop();
            }
            Thread.sleep(random.nextInt(20));
        }
        taps.stop();
        State state = app.settled();
        assertEquals(state.detail, Phase.READY, state.phase);
        state.turns.forEach(turn -> assertEquals(turn.error, Status.STOPPED, turn.status));
        app.talk();
    }

    @Test
    public void aChatWithThoughtsAndCallsGoesOnAfterARestart() throws Exception {
        JSONArray script = Known.chat("tool");
        Running first = start("puppet");
        first.open();
        State before = first.send(script.getJSONObject(0).getString("message"), true);
        Files.copy(file("chat.json"), Path.of("chat.json")); // for tests/release/pin.py
        Running second = start("puppet");
        State after = second.open();
        assertEquals(last(before).thought(), last(after).thought());
        assertEquals("41.328", last(after).calls().get(0).result);
        assertEquals(before.contextTokens(), after.contextTokens());
        assertEquals("You're welcome.", last(second.send("Thanks!", false)).answer());
    }

    @Test
    public void aProcessThatEndsInMidReplyLeavesAStoppedTurn() throws Exception {
        Running app = start("talker");
        app.open();
        app.talk();
        List<Turn> saved = new ChatFile(file("chat.json").toFile()).load();
        assertEquals(Phase.REPLYING, app.controller.state().phase);
        assertEquals("Hi", saved.get(0).message);
        assertEquals(Status.STOPPED, saved.get(0).status);
    }

    @Test
    public void aNewChatEmptiesAFullContextAndTheFile() throws Exception {
        Running app = start("short");
        app.open();
        assertEquals(256, app.send("Hi", false).contextTokens());
        assertEquals(0, app.after(app.controller::newChat).contextTokens());
        assertTrue(start("short").open().turns.isEmpty());
        assertFalse(last(app.send("Hi", false)).answer().isEmpty());
    }

    @Test
    public void aSavedChatThatCannotBeReadIsKeptAndReported() throws Exception {
        String deep = "{\"schema\":1,\"turns\":['\"'," + "[".repeat(100_000);
        String huge = "{\"schema\":1,\"turns\":[]}" + " ".repeat(ChatFile.MAX_BYTES);
        for (String text : List.of("", "{\"schema\":2,\"turns\":[]}", "{\"schema\":1,\"turns\":[{}]}", deep, huge)) {
            Files.writeString(file("chat.json"), text);
            State state = start("short").open();
            assertEquals(List.of(Phase.READY, Notice.CHAT_UNREAD), List.of(state.phase, state.notice));
            assertTrue(text.equals(Files.readString(file("chat.json.unread"))));
        }
    }

    @Test
    public void aWarningDoesNotHideThatTheSavedChatWasLost() throws Exception {
        Files.writeString(file("chat.json"), "{");
        Phone.setRam(1000);
        Running app = start("short");
        assertEquals(Notice.LOW_RAM, app.open().notice);
        assertEquals(Notice.CHAT_UNREAD, app.after(app.controller::goOn).notice);
        assertEquals(Notice.NONE, app.send("Hi", false).notice);
    }

    @Test
    public void aChatThatAReleaseSavedGoesOn() throws Exception {
        for (String release : System.getProperty("releases").split(File.pathSeparator)) {
            Files.copy(Path.of(release, "chat.json"), file("chat.json"), StandardCopyOption.REPLACE_EXISTING);
            Running app = start("puppet");
            goOnWithTheSavedChat(app);
            app.after(app.controller::close);
        }
    }

    private static void goOnWithTheSavedChat(Running app) throws Exception {
        State state = app.open();
        Turn saved = last(state);
        assertEquals(List.of(Notice.NONE, Status.DONE), List.of(state.notice, saved.status));
        assertEquals("Add 12% to the bill, then divide by five.\n\nThat rounds to 41.33.", saved.thought());
        assertEquals("Each of you pays **€41.33**, tip included. 🍝", saved.answer());
        assertEquals("41.328", saved.calls().get(0).result);
        assertTrue(saved.stats.decodedTokens > 0 && state.contextTokens() > saved.stats.decodedTokens);
        assertEquals("You're welcome.", last(app.send("Thanks!", false)).answer());
    }

    @Test
    public void aChatThatCannotBeSavedSaysSoAndGoesOn() throws Exception {
        Files.createDirectory(file("chat.json.partial"));
        Running app = start("puppet");
        app.open();
        State state = app.send("One?", true);
        assertEquals(Notice.CHAT_UNSAVED, state.notice);
        assertEquals("First.", last(state).answer());
    }

    @Test
    public void withNoUsableGpuItFallsBackAndSaysSo() throws Exception {
        Running app = start("gpu");
        State state = app.open();
        assertEquals(List.of(Backend.GPU, Backend.CPU), state.model.backends);
        assertEquals(List.of(Phase.READY, Backend.CPU), List.of(state.phase, state.backend));
        assertEquals(Notice.GPU_FAILED, state.notice);
        assertFalse(state.detail, state.detail.isEmpty() || state.detail.contains("ERROR: ["));
        app.talk();
        assertEquals(Notice.NONE, app.after(() -> app.controller.chooseBackend(Backend.CPU)).notice);
        assertEquals(Notice.NONE, start("gpu").open().notice); // The choice is kept.
    }

    @Test
    public void aModelThatMayNotFitWaitsForTheUser() throws Exception {
        Phone.setRam(1000);
        Running app = start("absent");
        assertEquals(Notice.NO_BUNDLE, app.open().notice);
        push("short");
        State state = app.after(app.controller::goOn);
        assertEquals(List.of(Phase.WAITING, Notice.LOW_RAM), List.of(state.phase, state.notice));
        assertEquals(Phase.READY, app.after(app.controller::goOn).phase);
    }

    @Test
    public void loadsThatEndedTheProcessAreNotRepeatedUnasked() throws Exception {
        start("short").open();
        Files.writeString(phone.file("CPU.seal").resolveSibling("CPU.loading"), "{\"count\": 2}");
        Running app = start("short");
        assertEquals(Notice.LOAD_INTERRUPTED, app.open().notice);
        assertEquals(Phase.READY, app.after(app.controller::goOn).phase);
    }

    @Test
    public void eachKindOfTurnIsShownToTheModelAsItWasWritten() throws Exception {
        Running app = start("puppet");
        app.open();
        for (String name : List.of("emoji", "switch", "tool", "two calls", "mistake", "silence")) {
            app.after(app.controller::newChat);
            JSONArray script = Known.chat(name);
            for (int i = 0; i < script.length(); i++) {
                JSONObject expected = script.getJSONObject(i);
                assertEquals(Status.FULL, last(app.send("7 ".repeat(4000), false)).status); // which is left out
                Turn turn = last(app.send(expected.getString("message"), expected.getBoolean("think")));
                assertEquals(turn.error, Status.DONE, turn.status);
                assertEquals(expected.getString("answer"), turn.answer());
                assertEquals(expected.getJSONArray("rounds").length() + 1, turn.steps.size());
            }
        }
    }

    @Test
    public void whatAnEarlierVersionMadeOfItsBundleGoesAndAPickedOneStays() throws Exception {
        Files.write(file("model.litertlm"), Known.bytes("short"));
        Files.write(Files.createDirectories(file("weights/a/CPU")).resolve("cache"), new byte[9]);
        assertEquals(256, start("talker").open().model.context);
        assertFalse(Files.exists(file("weights")));
        Files.writeString(file("model.sha256"), "of the app's own bundle");
        assertEquals(32768, start("talker").open().model.context);
        assertFalse(Files.exists(file("model.litertlm")));
    }

    @Test
    public void anotherToolsBundleIsPickedAndAnswers() throws Exception {
        Running app = start("absent");
        assertEquals(Notice.NO_BUNDLE, app.open().notice);
        State state = app.pick(Known.bundle("foreign"));
        assertEquals(state.detail, Phase.READY, state.phase);
        assertEquals("foreign", state.name);
        assertEquals(Known.bundle("foreign").length(), state.model.peakBytes);
        assertEquals(100, (int) app.percents.get(app.percents.size() - 1));
        app.talk();
        app.after(app.controller::close);
        assertEquals("foreign", start("short").open().name);
    }

    @Test
    public void aBadPickLeavesTheModelThatWorks() throws Exception {
        Running app = start("absent");
        app.open();
        app.pick(Known.bundle("puppet"));
        byte[] whole = Files.readAllBytes(Known.bundle("short").toPath());
        for (int length : new int[] {0, 5, 20, 100, whole.length / 2}) {
            State state = app.pick(Files.write(file("cut"), Arrays.copyOf(whole, length)).toFile());
            assertEquals(List.of(Phase.READY, Notice.PICK_FAILED), List.of(state.phase, state.notice));
            assertTrue(state.detail, state.detail.contains(length < 32 ? "not a LiteRT-LM bundle" : "cut short"));
        }
        byte[] zeroed = whole.clone();
        Arrays.fill(zeroed, whole.length - 40_000, whole.length - 10_000, (byte) 0);
        assertTrue(app.pick(Files.write(file("zeroed"), zeroed).toFile()).detail.contains("differ from the hash"));
        assertEquals(Notice.PICK_FAILED, app.pick(file("gone").toFile()).notice);
        assertEquals("First.", last(app.send("One?", true)).answer());
        assertArrayEquals(
                Files.readAllBytes(Known.bundle("puppet").toPath()), Files.readAllBytes(file("model.litertlm")));
        assertFalse(Files.exists(file("model.litertlm.partial")));
    }

    @Test
    public void aPickTooLargeForTheStorageIsRefusedBeforeItIsRead() throws Exception {
        Running app = start("short");
        app.open();
        State state = app.after(() -> app.controller.pick(app.source(new File("never read"), 1L << 55)));
        assertTrue(state.detail, state.detail.contains("GB is free"));
    }

    @Test
    public void anInstallTakesOverFromAnEarlierPickOnlyIfItsBundleIsThere() throws Exception {
        Running app = start("absent");
        app.open();
        app.pick(Known.bundle("short"));
        phone.updateTheApp(Long.MAX_VALUE);
        assertEquals(256, start("absent").open().model.context);
        assertEquals(32768, start("talker").open().model.context);
        assertFalse(Files.exists(file("model.litertlm")));
    }
}
