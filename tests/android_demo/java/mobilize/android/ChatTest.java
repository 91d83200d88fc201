package mobilize.android;

import static mobilize.support.Phone.assertFails;
import static mobilize.support.Phone.await;
import static mobilize.support.Phone.failureOf;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertSame;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;

import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Queue;
import java.util.Random;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.Consumer;
import mobilize.android.MobilizeException.Kind;
import mobilize.android.Usage.Ending;
import mobilize.support.Known;
import mobilize.support.Phone;
import org.json.JSONObject;
import org.junit.Rule;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.annotation.Config;

/** What a chat has beyond Python's: tools that it runs, threads, and closing. chats.json has what the two share. */
@RunWith(RobolectricTestRunner.class)
@Config(sdk = 35)
public class ChatTest {
    private static final Consumer<Chunk> UNHEARD = chunk -> {};

    @Rule public final Phone phone = new Phone();

    private static ChatOptions withCalculator(Tool tool) throws Exception {
        return new ChatOptions().think(false).tool(Known.facts().getString("calculator"), tool);
    }

    private static ReplyOptions thinking() {
        return new ReplyOptions().think(true);
    }

    /** Returns in the middle of a reply that would go on for minutes. */
    private static CompletableFuture<Reply> talk(Chat chat) {
        CountDownLatch begun = new CountDownLatch(1);
        CompletableFuture<Reply> reply = chat.send("Hi", chunk -> begun.countDown());
        Known.await(begun);
        return reply;
    }

    @Test
    public void toolsAreRunAndTheHistoryCanBeStored() throws Exception {
        Model model = phone.load("puppet");
        Chat chat = model.chat(withCalculator(given -> given.getString("expression").contains("*") ? "6" : "8"));
        List<String> seen = new ArrayList<>();
        Reply reply = await(chat.send("Both?", thinking(), chunk -> {
            if (chunk.kind == Chunk.Kind.TOOL_CALL || chunk.kind == Chunk.Kind.TOOL_RESULT) {
                seen.add(chunk.arguments().optString("expression", chunk.text));
            }
        }));
        assertEquals(List.of("2 * 3", "2 ^ 3", "6", "8"), seen);
        assertTrue(reply.text, reply.text.endsWith("6 and 8.") && reply.calls.isEmpty());
        assertEquals("Two sums.\nDone.\n", reply.thought);
        List<Message> stored = chat.history().stream().map(each -> Message.fromJson(each.toJson())).toList();
        assertEquals(
                List.of("user", "assistant", "tool", "tool", "assistant"), stored.stream().map(m -> m.role).toList());
        Chat later = model.chat(withCalculator(given -> "").history(stored));
        assertEquals("No more.", await(later.send("And?", UNHEARD)).text);
    }

    @Test
    public void aCallWithoutAToolIsTheAppsToAnswer() throws Exception {
        Chat chat =
                phone.load("puppet").chat(new ChatOptions().think(false).tool(Known.facts().getString("calculator")));
        Reply reply = await(chat.send("Half?", UNHEARD));
        assertEquals("{\"expression\": \"1/0\"}", reply.calls.get(0).argumentsJson);
        var result = List.of(Message.toolResult("calculator", "Error: division by zero"));
        assertEquals("1/2",
                await(chat.send(result, new ReplyOptions(), UNHEARD)).calls.get(0).arguments().get("expression"));
    }

    @Test
    public void aRefusalReachesTheModelAndAnyOtherFailureTheApp() throws Exception {
        Model model = phone.load("puppet");
        Chat chat = model.chat(withCalculator(given -> {
            if (given.getString("expression").equals("1/0")) {
                throw new IllegalArgumentException("division by zero");
            }
            return "0.5";
        }));
        assertEquals("0.5", await(chat.send("Half?", UNHEARD)).text);
        IOException offline = new IOException("offline");
        assertSame(offline, failureOf(model.chat(withCalculator(given -> { throw offline; })).send("Half?", UNHEARD)));
    }

    @Test
    public void aModelThatOnlyCallsIsCutOff() throws Exception {
        List<JSONObject> calls = new ArrayList<>();
        Chat chat = phone.load("puppet").chat(withCalculator(given -> calls.add(given) ? "2" : ""));
        assertFails(Kind.BAD_REPLY, "called tools 5 times", chat.send("Loop!", UNHEARD));
        assertEquals(5, calls.size());
    }

    @Test
    public void aStopWhileAToolRunsKeepsItsResult() throws Exception {
        AtomicReference<Chat> chat = new AtomicReference<>();
        chat.set(phone.load("puppet").chat(withCalculator(given -> {
            chat.get().stop();
            return "2";
        })));
        assertEquals(Ending.CANCELLED, await(chat.get().send("Loop!", UNHEARD)).usage.ending);
        assertEquals(List.of("Loop!", "", "2"), chat.get().history().stream().map(each -> each.text).toList());
    }

    @Test
    public void aMessageWhileToolsRunKeepsWhatTheyReturnedAndLeavesNoCallOpen() throws Exception {
        AtomicReference<Chat> chat = new AtomicReference<>();
        chat.set(phone.load("puppet").chat(withCalculator(given -> {
            if (given.getString("expression").contains("^")) {
                await(chat.get().send("Next", new ReplyOptions().maxTokens(1), UNHEARD));
            }
            return "6";
        })));
        assertEquals(Ending.CANCELLED, await(chat.get().send("Both?", thinking(), UNHEARD)).usage.ending);
        assertEquals(
                List.of("6", "Error: the chat went on before this call had a result.", "", "Next"),
                chat.get().history().subList(2, 6).stream().map(each -> each.text).toList());
    }

    @Test
    public void aStopSparesTheToolsThatHaveNotBegun() throws Exception {
        AtomicReference<Chat> chat = new AtomicReference<>();
        List<JSONObject> calls = new ArrayList<>();
        chat.set(phone.load("puppet").chat(withCalculator(given -> {
            chat.get().stop();
            return calls.add(given) ? "6" : "";
        })));
        assertEquals(List.of(), await(chat.get().send("Both?", thinking(), UNHEARD)).calls);
        assertEquals(1, calls.size());
    }

    @Test
    public void theAppsResultsTakeTheirPlacesAmongTheChatsOwn() throws Exception {
        Message calls = Message.assistant(List.of(Chunk.call("ask", "{}"), Chunk.call("calculator", "{}")));
        ChatOptions options = withCalculator(given -> "").tool("{\"name\": \"ask\"}");
        Chat chat = phone.load("puppet").chat(options.history(List.of(Message.user("Hi"), calls)));
        String prompt = await(chat.prompt(Message.toolResult("ask", "Bonn")));
        assertTrue(prompt, prompt.matches("(?s).*Bonn.*the chat went on.*"));
    }

    @Test
    public void aToolsListIsDataUnlessItsItemsAreTypedParts() {
        String tool = "{\"role\": \"tool\", \"content\": [{%s\"text\": \"a\"}]}";
        assertEquals("[{\"text\": \"a\"}]", Message.fromJson(tool.formatted("")).text);
        assertEquals("a", Message.fromJson(tool.formatted("\"type\": \"text\", ")).text);
    }

    @Test
    public void aListenerOrAToolMayWaitForAnotherReply() throws Exception {
        Model model = phone.load("puppet");
        Tool asking = given -> await(model.chat(withCalculator(other -> "")).send("One?", thinking(), UNHEARD)).text;
        List<String> answers = new ArrayList<>();
        await(model.chat(withCalculator(asking)).send("Loop!", chunk -> {
            try {
                answers.add(chunk.kind == Chunk.Kind.TOOL_CALL ? asking.call(null) : chunk.text);
            } catch (Exception e) {
                throw new AssertionError(e);
            }
        }));
        assertEquals(List.of("First.", "First."), answers.stream().map(String::trim).toList());
    }

    @Test
    public void aSlowListenerLosesNothing() throws Exception {
        Model model = phone.load("short");
        ReplyOptions limit = new ReplyOptions().maxTokens(200);
        CompletableFuture<Reply> other = new CompletableFuture<>();
        StringBuilder heard = new StringBuilder();
        CompletableFuture<Reply> slow = model.chat().send("Hi", limit, chunk -> {
            other.join();
            heard.append(chunk.answer());
        });
        other.complete(await(model.chat().send("Hi", limit, UNHEARD)));
        assertEquals(200, await(slow).usage.replyTokens);
        assertEquals(other.get().text, heard.toString());
    }

    @Test
    public void eachWayOfStoppingEndsTheReplyAndTheChatGoesOn() throws Exception {
        Chat chat = phone.load("talker").chat();
        CompletableFuture<Reply> first = talk(chat);
        CompletableFuture<Reply> second = talk(chat);
        assertEquals(Ending.CANCELLED, await(first).usage.ending);
        assertEquals(first.get().text, chat.history().get(1).text);
        second.cancel(true);
        RuntimeException bug = new IllegalStateException("in the listener");
        assertSame(bug, failureOf(chat.send("Hi", chunk -> { throw bug; })));
        assertEquals(3, await(chat.send("Hi", new ReplyOptions().maxTokens(3), UNHEARD)).usage.replyTokens);
        assertEquals(8, chat.history().size());
    }

    @Test
    public void closingInMidReplyAndLoadingAtOnce() throws Exception {
        for (int round = 0; round < 10; round++) {
            Model model = phone.load("talker");
            Chat chat = model.chat();
            CompletableFuture<Reply> running = talk(chat);
            Chat other = model.chat();
            CompletableFuture<Reply> waiting = other.send("Next", UNHEARD);
            assertEquals("Next", other.history().get(0).text);
            model.close();
            assertEquals(Ending.CANCELLED, await(running).usage.ending);
            assertEquals("", await(waiting).text);
            assertTrue(failureOf(chat.send("Hi", UNHEARD)) instanceof IllegalStateException);
            assertEquals(running.get().text, chat.history().get(1).text);
        }
    }

    @Test
    public void callsFromManyThreadsAllEndAndNoChatHearsAnother() throws Exception {
        Model model = phone.load("talker");
        String expected = Phone.answer(model);
        Chat shared = model.chat();
        Queue<CompletableFuture<Reply>> replies = new ConcurrentLinkedQueue<>();
        List<CompletableFuture<Void>> callers = new ArrayList<>();
        for (int seed = 0; seed < 4; seed++) {
            Random random = new Random(seed);
            callers.add(CompletableFuture.runAsync(() -> random.ints(25, 0, 4).forEach(choice -> {
                try {
                    switch (choice) {
                        case 0 -> replies.add(shared.send("Hi", new ReplyOptions().maxTokens(9), UNHEARD));
                        case 1 -> shared.stop();
                        case 2 -> shared.history().forEach(Message::toJson);
                        default -> assertEquals(expected, Phone.answer(model));
                    }
                } catch (Exception e) {
                    throw new AssertionError(e);
                }
            }), work -> new Thread(work).start()));
        }
        await(CompletableFuture.allOf(callers.toArray(new CompletableFuture[0])));
        await(CompletableFuture.allOf(replies.toArray(new CompletableFuture[0])));
        assertEquals(2 * replies.size(), shared.history().size());
    }

    @Test
    public void aStartIsReusedUnlessAChatForbidsIt() throws Exception {
        Model model = phone.load("talker");
        List<Integer> reused = new ArrayList<>();
        for (boolean reuse : new boolean[] {true, true, false}) {
            Chat chat = model.chat(new ChatOptions().system("7".repeat(300)).reuseStart(reuse));
            reused.add(await(chat.send("Hi", new ReplyOptions().maxTokens(1), UNHEARD)).usage.reusedTokens / 300);
        }
        assertEquals(List.of(0, 1, 0), reused);
    }

    @Test
    public void aThoughtLongerThanTheBundleCanRewindIsPrefilledAgain() throws Exception {
        Chat chat = phone.load("windowed").chat(new ChatOptions().think(true));
        int lastReply = 0;
        for (int near = 0, far = 0; near < 2 || far < 2; ) {
            Usage usage = await(chat.send("Hi", UNHEARD)).usage;
            near += usage.reusedTokens > 0 ? 1 : 0;
            far += lastReply > 256 ? 1 : 0;
            assertTrue(lastReply <= 256 || usage.reusedTokens == 0);
            lastReply = usage.replyTokens;
        }
    }

    @Test
    public void aBrokenEmojiIsStillAnswered() throws Exception {
        Chat chat = phone.load("talker").chat();
        assertFalse(await(chat.send("a\0b \ud83d", new ReplyOptions().maxTokens(3), UNHEARD)).text.isEmpty());
    }

    @Test
    public void thePenaltyIsTheCheckpointsUnlessTheReplyHasItsOwn() throws Exception {
        Model model = phone.load("penalized");
        JSONObject replies = Known.facts().getJSONObject("penalized");
        for (String penalty : List.of("0", "1")) {
            ReplyOptions options = penalty.equals("0") ? new ReplyOptions() : new ReplyOptions().repetitionPenalty(1);
            Reply reply =
                    await(model.chat(new ChatOptions().temperature(0)).send("Hi", options.maxTokens(20), UNHEARD));
            assertEquals(replies.getString(penalty), reply.text.trim());
        }
    }

    @Test
    public void aBundleOfAnEarlierReleaseWritesTheCharactersThatItSuppresses() throws Exception {
        JSONObject known = Known.facts().getJSONObject("released");
        for (String name : List.of("released", "released with a drafter")) {
            Chat chat = phone.load(name).chat(new ChatOptions().temperature(0).think(false));
            assertEquals(known.getString("answer"), await(chat.send(known.getString("message"), UNHEARD)).text.trim());
        }
    }

    @Test
    public void aBundleThatGuessesRunsToTheCapAsAPlainOneDoes() throws Exception {
        for (String message : List.of("Hi", "7".repeat(238))) { // The second leaves room for one token.
            List<String> replies = new ArrayList<>();
            for (String name : List.of("short", "guessing")) {
                Chat chat = phone.load(name).chat();
                assertFails(Kind.CONTEXT_FULL, "256 tokens is full", chat.send(message, UNHEARD));
                assertEquals(256, chat.usage().contextTokens);
                replies.add(chat.history().get(1).text + chat.usage().replyTokens);
            }
            assertEquals(replies.get(0), replies.get(1));
        }
    }

    @Test
    public void aRealModelRemembersAReplyThatWasStoppedAndFillsASchema() throws Exception {
        Chat chat = phone.load("smol").chat(new ChatOptions().temperature(0));
        Reply first = await(chat.send("What is the capital of France?", chunk -> {
            if (chunk.text.contains(".")) {
                chat.stop();
            }
        }));
        assertEquals("The capital of France is Paris.", first.text);
        String schema = "{\"type\": \"object\", \"properties\": {\"capital\": {\"type\": \"string\"}}, "
                + "\"required\": [\"capital\"]}";
        Reply second = await(chat.send("Say that again, in JSON.", new ReplyOptions().jsonSchema(schema), UNHEARD));
        assertTrue(second.text, new JSONObject(second.text).getString("capital").contains("Paris"));
    }

    @Test
    public void aMistakeOfTheAppsIsNamedAtOnce() throws Exception {
        Model model = phone.load("short");
        String tool = "{\"name\": \"f\"}";
        List<Runnable> mistakes = List.of(
                () -> new ChatOptions().temperature(Double.NaN),
                () -> new ChatOptions().topP(1.5),
                () -> new ChatOptions().tool("{\"description\": \"It has no name\"}"),
                () -> new ChatOptions().tool("{\"name\": \"f\", \"inputSchema\": {}}"),
                () -> new ChatOptions().tool("[" + tool + "]"),
                () -> new ChatOptions().tool(tool).tool(tool),
                () -> model.chat(new ChatOptions().tool(tool)),
                () -> model.chat().send(List.of(), new ReplyOptions(), UNHEARD),
                () -> new ReplyOptions().maxTokens(0),
                () -> new ReplyOptions().stopAt("a", ""),
                () -> new ReplyOptions().repetitionPenalty(0.5),
                () -> new ReplyOptions().jsonSchema("{}").regex("a"),
                () -> new LoadOptions().threads(0),
                () -> Source.catalog("../up", "https://example.com/catalog.json"),
                () -> Source.catalog("chat", "http://example.com/catalog.json"),
                () -> Source.download("chat", "https://example.com/a.litertlm", "abc", 1));
        mistakes.forEach(mistake -> assertThrows(IllegalArgumentException.class, mistake::run));
    }
}
