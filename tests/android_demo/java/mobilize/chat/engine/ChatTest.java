package mobilize.chat.engine;

import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertNotNull;
import static org.junit.Assert.assertNull;
import static org.junit.Assert.assertSame;
import static org.junit.Assert.assertTrue;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.Predicate;
import mobilize.chat.engine.Turn.Status;
import org.json.JSONArray;
import org.json.JSONObject;
import org.junit.After;
import org.junit.Rule;
import org.junit.Test;
import org.junit.rules.TemporaryFolder;

/** Chat and the JNI layer, on the real runtime. A puppet's reply is whole only if it was fed the right tokens. */
public final class ChatTest {
    @Rule public final TemporaryFolder folder = new TemporaryFolder();
    private final List<Turn> turns = new ArrayList<>();
    private final List<Turn> progress = new ArrayList<>();
    private Chat chat;

    private void load(String name) throws Exception {
        load(name, false, 0);
    }

    private void load(String name, boolean greedy, float penalty) throws Exception {
        if (chat != null) {
            chat.close();
            turns.clear();
        }
        Bot bot = new Bot("", List.of(new Calculator()), greedy, penalty);
        chat = new Chat(new Engine(new Model(Known.bundle(name), name), Backend.CPU, bot, folder.newFolder()), bot);
    }

    @After
    public void close() {
        chat.close();
        assertTrue(LiteRtLm.STREAMS.isEmpty());
    }

    private Turn send(String message, boolean think, Predicate<Turn> stopWhen) {
        AtomicBoolean stop = new AtomicBoolean();
        progress.clear();
        Turn turn = chat.send(turns, message, think, stop, soFar -> {
            progress.add(soFar);
            stop.set(stopWhen.test(soFar));
        });
        turns.add(turn);
        return turn;
    }

    private Turn play(JSONObject script) throws Exception {
        Turn turn = send(script.getString("message"), script.getBoolean("think"), soFar -> false);
        assertEquals(turn.error, Status.DONE, turn.status);
        assertEquals(script.getString("answer"), turn.answer());
        assertEquals(script.getString("thought"), turn.steps.get(turn.steps.size() - 1).thought.trim());
        JSONArray rounds = new JSONArray();
        for (Turn.Step step : turn.steps.subList(0, turn.steps.size() - 1)) {
            JSONArray calls = new JSONArray();
            step.calls.forEach(call -> calls.put(new JSONArray().put(call.arguments.opt("expression")).put(call.result)));
            rounds.put(new JSONArray().put(step.thought.trim()).put(calls));
        }
        assertEquals(script.getJSONArray("rounds").toString(), rounds.toString());
        return turn;
    }

    private void play(String name, boolean forgetting) throws Exception {
        JSONArray script = Known.chat(name);
        chat.forget();
        turns.clear();
        for (int i = 0; i < script.length(); i++) {
            play(script.getJSONObject(i));
            if (forgetting) {
                chat.forget();
            }
        }
    }

    @Test
    public void emojiCrossJniBothWaysAndStreamUnbroken() throws Exception {
        load("puppet");
        Turn turn = play(Known.chat("emoji").getJSONObject(0));
        assertTrue(progress.size() > 10);
        for (Turn soFar : progress) {
            assertEquals(Status.RUNNING, soFar.status);
            assertTrue(soFar.answer(), turn.answer().startsWith(soFar.answer()));
        }
    }

    @Test
    public void thePuppetNoticesAWrongPrompt() throws Exception {
        load("puppet");
        assertEquals("", send("One!", true, soFar -> false).answer());
    }

    @Test
    public void thinkingGoesOnOffAndOn() throws Exception {
        load("puppet");
        assertFalse(chat.engine.switchChangesStart);
        play("switch", false);
    }

    @Test
    public void aSwitchThatChangesTheHeaderStartsAnotherConversation() throws Exception {
        load("header");
        assertEquals("First.", send("a", false, soFar -> false).answer());
        assertEquals("Second.", send("b", true, soFar -> false).answer());
        Conversation thinking = chat.conversation;
        assertEquals("Third.", send("c", true, soFar -> false).answer());
        assertSame(thinking, chat.conversation);
        assertEquals("Fourth.", send("d", false, soFar -> false).answer());
    }

    @Test
    public void aThoughtLongerThanTheBundleCanRewindStartsAnotherConversation() throws Exception {
        load("windowed");
        int kept = 0;
        int dropped = 0;
        while (kept < 3 || dropped < 3) {
            Conversation before = chat.conversation;
            // A conversation that the runtime has refused is replaced before any reply, which stops this turn.
            Turn turn = send("Hi", true, soFar -> before != null && before != chat.conversation);
            assertEquals(turn.error, Status.DONE, turn.status);
            kept += before == null ? 0 : 1;
            if (turn.stats.decodedTokens > 256) {
                assertNull(chat.conversation);
                dropped++;
            } else if (turn.stats.decodedTokens < 128) {
                assertNotNull(chat.conversation);
            }
        }
    }

    @Test
    public void theCalculatorsResultReachesTheModel() throws Exception {
        load("puppet");
        play("tool", false);
    }

    @Test
    public void twoCallsAfterAThoughtStayTwo() throws Exception {
        load("puppet");
        play("two calls", false);
    }

    @Test
    public void aRefusedCallTellsTheModelWhy() throws Exception {
        load("puppet");
        play("mistake", false);
    }

    @Test
    public void aModelThatOnlyCallsIsCutOff() throws Exception {
        load("puppet");
        Turn turn = send("Loop!", false, soFar -> false);
        assertEquals(Status.FAILED, turn.status);
        assertEquals(Chat.MAX_TOOL_ROUNDS, turn.calls().size());
        assertTrue(turn.error, turn.error.contains("called tools 5 times"));
    }

    @Test
    public void aConversationMadeFromTheTurnsFeedsTheSameTokens() throws Exception {
        load("puppet");
        for (String name : List.of("emoji", "switch", "tool", "two calls")) {
            play(name, true);
        }
    }

    @Test
    public void afterAStopTheModelSeesWhatItHadSaid() throws Exception {
        load("puppet");
        JSONArray script = Known.chat("switch");
        Turn stopped = send("One?", true, soFar -> soFar.answer().equals("First."));
        assertEquals(Status.STOPPED, stopped.status);
        play(script.getJSONObject(1));
        play(script.getJSONObject(2));
    }

    @Test
    public void aStopEndsDecodingAndTheChatGoesOn() throws Exception {
        load("talker");
        for (int chunks : new int[] {1, 2, 40, 1, 7}) {
            Turn turn = send("Hi", false, soFar -> progress.size() == chunks);
            assertEquals(turn.error, Status.STOPPED, turn.status);
            assertEquals(chunks, progress.size());
            assertTrue(turn.stats.contextTokens < chat.engine.model.context);
        }
    }

    @Test
    public void aReplyRunsToTheCapAndCountsItsTokens() throws Exception {
        load("short");
        Turn turn = send("Hi", false, soFar -> false);
        assertEquals(Status.FULL, turn.status);
        assertEquals(256, turn.stats.contextTokens);
        assertEquals(progress.size(), turn.stats.decodedTokens); // This model's every token is a chunk.
        assertTrue(turn.stats.decodeSeconds > 0 && turn.stats.firstTokenSeconds > 0);
        assertEquals(Status.FULL, send("7".repeat(100), false, soFar -> false).status);
    }

    @Test
    public void aMessageThatDoesNotFitLeavesRoomForOneThatDoes() throws Exception {
        load("puppet");
        JSONArray script = Known.chat("switch");
        play(script.getJSONObject(0));
        for (int length : new int[] {4000, 50_000}) {
            Turn refused = send("7 ".repeat(length), false, soFar -> false);
            assertEquals(refused.error, Status.FULL, refused.status);
            assertTrue(refused.steps.isEmpty());
        }
        play(script.getJSONObject(1));
    }

    @Test
    public void aTemplateThatMovesItsToolsGetsANewConversation() throws Exception {
        load("moving");
        assertTrue(chat.engine.model.callsTools);
        assertEquals("First.", send("a", false, soFar -> false).answer());
        assertEquals("Second.", send("b", false, soFar -> false).answer());
    }

    @Test
    public void textThatIsNoUnicodeOrHoldsANulIsStillAnswered() throws Exception {
        load("talker");
        assertFalse(send("a\0b \ud83d", false, soFar -> true).answer().isEmpty());
    }

    @Test
    public void aThoughtThatFillsTheContextIsNoFinishedReply() throws Exception {
        for (String name : List.of("puppet", "dropping")) {
            load(name);
            play(Known.chat("long thought").getJSONObject(0));
            assertEquals(Status.FULL, send("Ponder!", true, soFar -> false).status);
        }
    }

    @Test
    public void thePenaltyIsTheCheckpointsUnlessTheBotHasItsOwn() throws Exception {
        JSONObject replies = Known.facts().getJSONObject("penalized");
        for (String penalty : List.of("0", "1")) {
            load("penalized", true, Float.parseFloat(penalty));
            String expected = replies.getString(penalty);
            assertEquals(expected, send("Hi", false, soFar -> false).answer().substring(0, expected.length()));
        }
    }

    @Test
    public void aBundleOfAnEarlierReleaseWritesTheCharactersThatItSuppresses() throws Exception {
        JSONObject known = Known.facts().getJSONObject("released");
        Bot bot = new Bot("", List.of(), true, 0);
        for (String name : List.of("released", "released with a drafter")) {
            if (chat != null) {
                chat.close();
                turns.clear();
            }
            chat = new Chat(new Engine(new Model(Known.bundle(name), name), Backend.CPU, bot, folder.newFolder()), bot);
            assertEquals(known.getString("answer"), send(known.getString("message"), false, soFar -> false).answer());
        }
    }

    @Test
    public void anEmptyReplyKeepsItsStopToken() throws Exception {
        load("puppet");
        play("silence", false);
    }

    @Test
    public void aBundleThatGuessesRunsToTheCapAsAPlainOneDoes() throws Exception {
        for (String message : List.of("Hi", "7".repeat(238))) { // The second leaves room for one token.
            load("short");
            Turn plain = send(message, false, soFar -> false);
            load("guessing");
            Turn guessed = send(message, false, soFar -> false);
            assertEquals(guessed.error, Status.FULL, guessed.status);
            assertEquals(plain.answer(), guessed.answer());
            assertEquals(plain.stats.decodedTokens, guessed.stats.decodedTokens);
            assertEquals(256, guessed.stats.contextTokens);
        }
    }

    @Test
    public void aRealModelRemembersAReplyThatWasStopped() throws Exception {
        load("smol");
        Turn first = send("What is the capital of France?", true, soFar -> soFar.answer().contains("."));
        assertTrue(first.answer(), first.answer().contains("Paris"));
        assertEquals("", first.thought());
        Turn second = send("And of Japan?", false, soFar -> soFar.answer().contains("Tokyo"));
        assertTrue(second.answer(), second.answer().contains("Tokyo"));
    }
}
