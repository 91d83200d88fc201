/** The library for coroutines. Each function may be called on the main thread, and cancelling it stops its work. */
@file:JvmName("Coroutines")

package mobilize.android

import android.content.Context
import kotlinx.coroutines.CancellationException
import kotlinx.coroutines.channels.Channel
import kotlinx.coroutines.channels.awaitClose
import kotlinx.coroutines.flow.Flow
import kotlinx.coroutines.flow.buffer
import kotlinx.coroutines.flow.callbackFlow
import kotlinx.coroutines.future.await

/** See [Model.load]. */
suspend fun loadModel(context: Context, source: Source, options: LoadOptions = LoadOptions()): Model {
    val loading = Model.load(context, source, options)
    try {
        return loading.await()
    } catch (e: CancellationException) {
        loading.thenAccept(Model::close) // It may have been loaded just as the caller went away.
        throw e
    }
}

/** See [Model.update]. */
suspend fun updateModel(context: Context, source: Source, options: LoadOptions = LoadOptions()): Boolean =
    Model.update(context, source, options).await()

/** See [Model.delete]. */
suspend fun deleteModel(context: Context, source: Source) {
    Model.delete(context, source).await()
}

/** Sends a message each time that it is collected. No chunk is lost, however slow the collector is. */
fun Chat.stream(message: String, options: ReplyOptions = ReplyOptions()): Flow<Chunk> =
    stream(listOf(Message.user(message)), options)

fun Chat.stream(messages: List<Message>, options: ReplyOptions = ReplyOptions()): Flow<Chunk> =
    callbackFlow {
        val reply = this@stream.send(messages, options) { trySend(it) }
        reply.whenComplete { _, error -> close(error) }
        awaitClose { reply.cancel(false) }
    }.buffer(Channel.UNLIMITED)

/** Sends a message, and returns the whole reply. */
suspend fun Chat.reply(message: String, options: ReplyOptions = ReplyOptions()): Reply =
    reply(listOf(Message.user(message)), options)

suspend fun Chat.reply(messages: List<Message>, options: ReplyOptions = ReplyOptions()): Reply =
    send(messages, options) {}.await()
